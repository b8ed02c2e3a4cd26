# MOVED
from oloproof.labelling.validating import validate_judge
