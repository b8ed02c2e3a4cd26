import pytest
from checks import TURN_CHECKS, baseline_turn


@pytest.fixture
def adapter():
    return baseline_turn


@pytest.mark.oloproof("data/turns.jsonl", evaluators=TURN_CHECKS)
def test_turns(output):
    assert output["answer"]
