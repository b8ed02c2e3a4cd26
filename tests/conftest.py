from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """Real datasets, which are kept beside the checkout and not in it."""
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the datasets in ../shared/data")
    return SHARED_DATA
