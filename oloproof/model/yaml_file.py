# MOVED
from oloproof.files.settings import Located, explain, normal_word, read_yaml
