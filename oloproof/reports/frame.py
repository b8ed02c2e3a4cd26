# MOVED
from oloproof.reports.tables import result_frame
