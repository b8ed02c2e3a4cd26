# MOVED
from oloproof.labelling.samples import add_labels, sample_to_label
