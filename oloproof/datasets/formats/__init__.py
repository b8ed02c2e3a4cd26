"""The formats of logs, tables and test sets. Those of traces are in `oloproof.datasets.traces`."""
