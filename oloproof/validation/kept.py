# MOVED
from oloproof.labelling.kept import measure_kept, will_measure
