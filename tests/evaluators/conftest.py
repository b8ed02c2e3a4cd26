import contextlib

import pytest

import oloproof


@pytest.fixture(scope="session")
def verdicts(tmp_path_factory):
    """Gives what a check makes of a conversation with these replies, or else of a bare `output`."""
    store = tmp_path_factory.mktemp("store")

    def verdicts(check, *replies, expected=None, prices=None, output=None, **conversation):
        turns = [reply if isinstance(reply, dict) else {"answer": reply} for reply in replies]
        conversation["turns"] = [{"index": n, **turn} for n, turn in enumerate(turns, 1)]
        conversation.setdefault("declared_turns", len(turns) + conversation.get("truncated", False))

        @oloproof.system(records=[oloproof.CONVERSATION] if replies else [])
        def application(given):
            if replies:
                oloproof.current_case().artifact(oloproof.CONVERSATION, conversation)
            elif "state" in conversation:
                oloproof.current_case().state(conversation["state"])
            return output

        with contextlib.chdir(store):  # In a checkout, each run would wait for git.
            result = oloproof.evaluate(
                system=application,
                dataset=[{"input": "a question", "expected": expected}],
                evaluators=[check],
                prices=prices,
            )
        (case,) = result.cases()
        assert case.error is None
        assessment = case.judgments[check.criterion]
        return assessment.turns or (assessment.outcome,)

    return verdicts


@pytest.fixture(scope="session")
def judge(verdicts):
    """Gives the one judgment of an evaluator in case scope."""
    return lambda *arguments, **settings: verdicts(*arguments, **settings)[0]


@pytest.fixture(scope="session")
def words(verdicts):
    return lambda *arguments, **settings: [one.word for one in verdicts(*arguments, **settings)]
