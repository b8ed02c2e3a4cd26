"""These tests need the `mlflow` extra: `OLOPROOF_TEST_MLFLOW=1 pytest tests/mlflow_store`."""

import os

if os.environ.get("OLOPROOF_TEST_MLFLOW") == "1":
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1")
else:
    collect_ignore_glob = ["test_*.py"]
