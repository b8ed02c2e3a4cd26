"""Files and rows to cases.

`sources` turns files into rows, and `reader` gives each row to its format. The formats, in
`formats` and `traces`, yield native rows, and `native` makes those into cases.
"""

from oloproof.datasets.native import write_row
from oloproof.datasets.protocol import DatasetFormat
from oloproof.datasets.reader import Dataset, read_dataset

__all__ = ["Dataset", "DatasetFormat", "read_dataset", "write_row"]
