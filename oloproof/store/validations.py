# MOVED
from oloproof.store.labels import FOLDER, read_validations
