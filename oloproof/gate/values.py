# MOVED
from oloproof.metrics.values import NOT_RUN, Absent, Cell, Row, Series, Tally, Unknown, by_case, cell_of, cells_of, cluster_of, mean, pairwise_series, range_of, rows_of, series_of, tallies_of, trial_key, unit_of, units_of
