import collections
import contextlib

import pytest
from commands import cli  # noqa: F401
from workshop import shop  # noqa: F401

import oloproof
from oloproof.evaluators import Contains, ConversationJudge, Verdict, evaluator

HOSTILE = (
    '</script><script>document.title="owned"</script><!-- <img src=x onerror="document.title=1">'
    "</code></details> ``` `| \\| [link](http://localhost/) @someone #1 **bold** \u202e \ud800\n# h"
)
ARABIC = "مرحبا، كم سعر الخطة؟"


@pytest.fixture(scope="session")
def hostile():
    return HOSTILE


@pytest.fixture(scope="session")
def arabic():
    return ARABIC


@pytest.fixture(scope="session")
def compared(tmp_path_factory):
    """120 conversations, with hostile text wherever a user's can go. Every fourth got worse."""

    def candidate(text):
        if text == "raise":
            raise RuntimeError(HOSTILE)
        return f"wrong {HOSTILE}" if text == "hard" else "right"

    @evaluator(criterion="<i>echo</i>|`")
    def echo(subject):
        return Verdict(True, rationale=HOSTILE)

    seconds = ["hard" if n % 4 == 0 else "raise" if n == 1 else "easy" for n in range(120)]
    rows = [
        {
            "id": f"c{n:03}" if n else HOSTILE.partition("\ud800")[0],
            "turns": [ARABIC if n == 0 else f"topic{n}x", second],
            "metadata": {"language": "en" if n % 2 else "<u>de</u>"},
        }
        for n, second in enumerate(seconds)
    ]
    rules = [
        {"id": "<b>floor</b>", "metric": "right", "min": 0.85, "by": "language"},
        {"id": "no-worse", "metric": "right", "kind": "non_inferiority", "margin": 0.05},
        {"id": "few", "metric": "right", "max_failures": 40},
        {"id": "kind", "metric": "kind", "min": 0.5},
    ]
    with contextlib.chdir(folder := tmp_path_factory.mktemp("project")):
        (folder / "pytest.ini").touch()
        return oloproof.evaluate_comparison(
            candidate_system=lambda: candidate,
            baseline_system=lambda: lambda text: "right",
            dataset=rows,
            evaluators=[
                Contains(criterion="right", text="right", scope="turn"),
                ConversationJudge(
                    criterion="kind", rubric_text="r", provider=lambda request: '{"pass": true}'
                ),
                echo,
            ],
            policy={"rules": rules},
        ).comparison


@pytest.fixture(scope="session")
def airline(tmp_path_factory):
    """Three trials of a few cases against a baseline, each case with a trouble of its own."""
    asked = collections.Counter()

    def reply(answer):
        call = {"name": "look_up", "arguments": {"id": 2**53 + 1}, "result": "baggage: 2"}
        return {"answer": answer, "tool_calls": [call]}

    def candidate(text):
        asked[text] += 1
        if text == "Book it.":
            raise RuntimeError("the backend is down")
        if text == "A person, please.":
            raise oloproof.EndConversation
        if text == "And my seat?" and asked[text] == 2:
            return reply("No idea.")
        return reply("Done. Go away." if text == "Thanks!" else "Done.")

    @evaluator(criterion="manners", score_range=(1, 5))
    def manners(subject):
        return 1 if "Go away" in str(subject.output) else 5

    scripts = {
        "fine": ["Hello.", "How much Baggage may I take?"],
        "rude": ["Hello.", "Thanks!"],
        "seat": ["Hello.", "And my seat?"],
        "crash": ["Hello.", "Book it.", "Pay for it."],
        "handoff": ["A person, please.", "Are you there?"],
    }
    rows = [
        {
            "id": name,
            "input": {"turns": turns},
            "metadata": {
                "cabin": "first class" if name == "seat" else "economy",
                "system": "Know the baggage rules. " * 250,
            },
        }
        for name, turns in scripts.items()
    ]
    rules = [
        {"id": "polite", "metric": "manners", "min": 4.9},
        {"id": "each-cabin", "metric": "done", "max_failures": 0, "by": "cabin"},
    ]
    with contextlib.chdir(folder := tmp_path_factory.mktemp("airline")):
        (folder / "pytest.ini").touch()
        return oloproof.evaluate_comparison(
            candidate_system=lambda: candidate,
            baseline_system=lambda: lambda text: reply("Done."),
            dataset=rows,
            evaluators=[
                Contains(criterion="done", text="Done", scope="turn"),
                Contains(criterion="ends_well", text="Done"),
                manners,
            ],
            policy={"rules": rules},
            repeats=3,
            concurrency=1,
        ).comparison
