# MOVED
from oloproof.reports.tables import sheet
