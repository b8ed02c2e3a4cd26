import os
import signal
import sys
from pathlib import Path

import pytest
from _pytest.pytester import SysModulesSnapshot
from hypothesis import HealthCheck, settings

from oloproof.privacy import keys

# numpy would start a thread for each core, in every process that a test starts.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# A shell ignores Ctrl-C for a background job, and the processes that tests interrupt would too.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """Real datasets, which are kept beside the checkout and not in it."""
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the datasets in ../shared/data")
    return SHARED_DATA


@pytest.fixture(autouse=True)
def _start_as_a_new_process(monkeypatch):
    """A run inside a test is no xdist worker, and has not seen the keys of earlier tests."""
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    for known in (keys._known, keys._places, keys._environment):
        known.clear()


@pytest.fixture(autouse=True, scope="session")
def _keep_libraries_loaded():
    """pytester forgets what a run imported, and numpy cannot be imported twice."""
    restore = SysModulesSnapshot.restore

    def restore_but_libraries(snapshot):
        homes = (sys.prefix, sys.base_prefix, str(ROOT / "oloproof"), str(ROOT / "pytest_oloproof"))
        libraries = {
            name: module
            for name, module in sys.modules.items()
            if (getattr(module, "__dict__", {}).get("__file__") or sys.prefix).startswith(homes)
        }
        restore(snapshot)
        sys.modules.update(libraries)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SysModulesSnapshot, "restore", restore_but_libraries)
        yield
