import sys

import pytest

from oloproof.model.errors import SetupError
from oloproof.reports.mlflow import log_to_mlflow


def test_writing_back_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(SetupError, match="mlflow extra"):
        log_to_mlflow(None)
