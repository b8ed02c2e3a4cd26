import pytest

TICKETS = """
{"ticket": "T-1", "queue": "orders", "customer_wrote": ["Where is order 17?"]}
{"ticket": "T-2", "queue": "orders", "customer_wrote": ["Hello.", "Refund order 18."]}
"""
SUITE = """
import pytest
from oloproof.evaluators import ToolNotCalled

def bot(text):
    steps = [{"do": "refund", "with": {"order": 18}}] if "Refund" in text else []
    return {"bot_says": "Done.", "steps": steps}

@pytest.fixture
def adapter():
    return bot

@pytest.mark.oloproof("tickets.jsonl", evaluators=[ToolNotCalled(name="refund")])
def test_desk(conversation):
    assert conversation.turns[0].answer == "Done."
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_tickets_are_played_and_the_bots_steps_are_its_calls(pytester, workers):
    pytester.makeini("[pytest]")
    pytester.makefile(".jsonl", tickets=TICKETS)
    pytester.makepyfile(SUITE)
    if workers:
        pytest.importorskip("xdist")
    result = pytester.runpytest_subprocess(*([f"-n{workers}"] if workers else []))
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*test_desk[[]T-2[]]*"])
