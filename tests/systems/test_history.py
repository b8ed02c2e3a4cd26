"""A row's history, in any vendor's form, reaches a session and the transcript in ours."""

import pytest

import oloproof

GIVEN = [
    {"type": "human", "content": "My order is A1."},
    {"role": "assistant", "content": [{"type": "text", "text": "Noted."}]},
]
OURS = [{"role": "user", "content": "My order is A1."}, {"role": "assistant", "content": "Noted."}]


class Assistant:
    async def start_conversation(self, history):
        self.history = history
        yield "Welcome "
        yield "back."

    def ask(self, text):
        return {"answer": self.history}


def played(system, store, history=GIVEN):
    rows = [{"input": {"history": history, "turns": ["Which order?"]}}]
    evaluators = ["conversation_completed"]
    return oloproof.evaluate(
        system=system, dataset=rows, evaluators=evaluators, store=store
    ).cases()


@pytest.mark.parametrize("history", [GIVEN, [["user", "My order is A1."], ["assistant", "Noted."]]])
def test_the_session_gets_the_history_and_may_speak_first(tmp_path, history):
    (case,) = played(Assistant, tmp_path, history)
    assert case.conversation.turns[0].answer == OURS
    assert case.conversation.history == (*OURS, {"role": "assistant", "content": "Welcome back."})


def test_a_history_that_a_session_cannot_take_is_not_dropped(tmp_path):
    (case,) = played(lambda: lambda text: "A1.", tmp_path)
    assert "start_conversation" in case.error


def test_a_history_that_is_no_messages_is_a_systems_own_but_never_dropped_for_a_session(tmp_path):
    def case_of(system):
        rows = [{"input": {"history": [{"price": 42}], "turns": ["How much?"]}}]
        checks = [oloproof.evaluators.Contains(criterion="price", text="42")]
        result = oloproof.evaluate(system=system, dataset=rows, evaluators=checks, store=tmp_path)
        return result.cases()[0]

    whole = case_of(oloproof.system()(lambda given: str(given["history"][0]["price"])))
    assert (whole.error, whole.output) == (None, "42")
    assert '"history"' in case_of(Assistant).error
