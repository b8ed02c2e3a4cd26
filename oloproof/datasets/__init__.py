"""Files and rows to cases. One module reads each format."""

from oloproof.datasets.dataset import Dataset, DatasetFormat, LeftOut
from oloproof.datasets.native import read_case, write_row
from oloproof.datasets.reader import read_dataset

__all__ = ["Dataset", "DatasetFormat", "LeftOut", "read_case", "read_dataset", "write_row"]
