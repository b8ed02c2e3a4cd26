"""Files and rows to cases.

`sources` turns files into rows, `detection` finds each row's format, the formats in `formats` and
`traces` yield native rows, and `native` makes those into cases. `reader` runs these steps.
"""

from oloproof.datasets.native import write_row
from oloproof.datasets.protocol import DatasetFormat
from oloproof.datasets.reader import Dataset, read_dataset

__all__ = ["Dataset", "DatasetFormat", "read_dataset", "write_row"]
