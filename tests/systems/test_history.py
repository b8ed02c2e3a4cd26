"""A row's history, in any vendor's form, reaches a session and the transcript in ours."""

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


def played(system, store):
    rows = [{"input": {"history": GIVEN, "turns": ["Which order?"]}}]
    evaluators = ["conversation_completed"]
    return oloproof.evaluate(
        system=system, dataset=rows, evaluators=evaluators, store=store
    ).cases()


def test_the_session_gets_the_history_and_may_speak_first(tmp_path):
    (case,) = played(Assistant, tmp_path)
    assert case.conversation.turns[0].answer == OURS
    assert case.conversation.history == (*OURS, {"role": "assistant", "content": "Welcome back."})


def test_a_history_that_a_session_cannot_take_is_not_dropped(tmp_path):
    (case,) = played(lambda: lambda text: "A1.", tmp_path)
    assert "start_conversation" in case.error
