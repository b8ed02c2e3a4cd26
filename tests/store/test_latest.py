"""Which run `latest` means as a baseline. A blocked command must not pass when it is run again."""

import pytest
from commands import cli  # noqa: F401
from workshop import shop  # noqa: F401

import oloproof
from oloproof.evaluators import Contains

RULE = {"metric": "good", "max_regressions": 0}
AGAINST_LATEST = "--oloproof-baseline=latest"
ADAPTER = """
@pytest.fixture
def adapter(case):
    def ask(text):
        if os.environ.get("INTERRUPT") == case.id:
            raise KeyboardInterrupt
        return "wrong" if os.environ.get("BROKEN") and case.id < "c02" else "right"
    return ask
"""


@pytest.fixture
def broken(shop, monkeypatch):  # noqa: F811
    """A project with a good run in its store, whose assistant has broken since."""
    shop.suite(adapter=ADAPTER)
    shop.policy(RULE)
    assert shop.run(gate=False).ret == 0
    monkeypatch.setenv("BROKEN", "1")
    return shop


def test_a_blocked_command_is_blocked_again_until_its_run_is_accepted_by_id(broken):
    assert broken.run(AGAINST_LATEST).ret == 1
    blocked = broken.result["run_id"]
    again = broken.run(AGAINST_LATEST)
    assert (again.ret, f"give its id, {blocked}" in again.text) == (1, True)
    assert broken.run(f"--oloproof-baseline={blocked}").ret == 0
    accepted = broken.result["run_id"]
    assert broken.run(AGAINST_LATEST).ret == 0
    assert accepted in broken.result["comparisons"][0]["baseline"]


def test_a_run_that_never_reached_its_gate_is_passed_over(broken, monkeypatch):
    good = broken.result["run_id"]
    monkeypatch.setenv("INTERRUPT", "c11")
    monkeypatch.setattr(type(broken.project), "note_gate", lambda *_: None)  # As under a kill.
    broken.run(AGAINST_LATEST, interrupted=True)
    assert broken.project.resolve("latest").run.id != good
    assert broken.project.resolve("latest", as_baseline=True).run.id == good


def test_the_command_line_blocks_a_run_too_and_still_counts_back_from_it(broken, cli):  # noqa: F811
    broken.run(gate=False)
    for _ in range(2):
        assert cli("compare latest latest~1 --policy release.yaml").code != 0
    assert broken.run(AGAINST_LATEST).ret == 1


def test_the_sdk_does_not_ratchet(tmp_path):
    def exit_code(answer, **options):
        return oloproof.evaluate(
            system=lambda: lambda text: answer,
            dataset=[{"turns": [f"Hello {n}."]} for n in range(5)],
            evaluators=[Contains(criterion="good", text="right")],
            store=tmp_path,
            **options,
        )

    exit_code("right")
    gated = {"baseline": "latest", "policy": {"rules": [RULE]}}
    assert [exit_code("wrong", **gated).gate.exit_code for _ in range(2)] == [1, 1]
