"""Rules on conversations that reuse the baseline's replies only in part."""

from model_server import chat
from reusing import Agent

from oloproof.evaluators import Contains


class Spoiling(Agent):
    """After the model, it spoils one reply, and keeps the spoilt text in its history."""

    def ask(self, text):
        answer = super().ask(text)["answer"].replace("Done 1.", "")
        self.messages[-1]["content"] = answer
        return answer


def test_a_fault_in_the_code_is_not_cleared_because_it_made_later_turns_live(desk):
    numbers = iter(range(1, 100))
    desk.server.script(lambda _: chat(f"Done {next(numbers)}."))
    desk.dataset = [{"id": "c0", "turns": ["hello", "more"]}]
    desk.evaluators = [Contains(criterion="good", text="Done", scope="turn")]
    desk.record()
    result = desk.reuse(lambda: Spoiling(desk.url))
    assert (result.reuse.untouched, result.gate.exit_code) == (0, 1)
    assert "the fault is in the code" in result.decisions[0].notes[0]


def test_what_an_offline_run_could_not_play_needs_a_key_and_has_not_got_worse(desk):
    desk.record()
    result = desk.reuse(desk.agent(refund="refunded in full"), offline=True)
    assert result.decisions[0].advice.startswith("run with --oloproof-reuse and a key")
    assert result.comparisons[0].worse == {}
