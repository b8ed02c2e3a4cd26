from oloproof_brevity import MaxWords

from oloproof.evaluators import Subject

SUITE = """
import pytest

@pytest.fixture
def adapter():
    return lambda text: text

@pytest.mark.oloproof([{"turns": ["Short."]}, {"turns": ["This one goes on and on."]}])
def test_echo():
    pass
"""


def test_the_limit_itself_is_allowed():
    subject = Subject(input=None, output={"answer": "one two three"})
    assert [MaxWords(limit=n).evaluate(subject).value for n in (2, 3)] == [False, True]


def test_a_project_can_use_it_from_yaml(pytester):
    pytester.makeini("[pytest]")
    pytester.makefile(".yaml", oloproof="evaluators: [{type: max_words, limit: 3}]")
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_subprocess()  # In one process, numpy cannot be imported twice.
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*max_words on turn 1: 6 words, of 3 allowed*"])
