import pytest
from workshop import shop  # noqa: F401

from oloproof.advice import Adviser
from oloproof.gate.conclude import conclude
from oloproof.gate.pairing import within_run
from oloproof.gate.policy import load_policy
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.run import Run, RunInfo, Status, Suite
from oloproof.model.spec import EvaluatorSpec


def decide(values, *rules, baseline=None, groups=None, tags=None, score_range=None, **settings):
    """The result for one value a case: True, False, a score, None (missing) or "n/a"."""
    cases = tuple(
        Case(
            id=f"c{n}",
            input=n,
            group_id=str(groups[n]) if groups else None,
            metadata={"tag": tags[n]} if tags and tags[n] else {},
        )
        for n in range(len(values))
    )
    systems = {"candidate": values} | ({"baseline": baseline} if baseline else {})
    spec = EvaluatorSpec(criterion="m", type_name="t", fingerprint="f", score_range=score_range)

    def trial(system, case, value):
        field = "excluded" if value == "n/a" else "score" if score_range else "passed"
        judgment = Judgment(criterion="m", **{field: True if value == "n/a" else value})
        return Trial(
            suite="s", system=system, case_id=case.id, recording=Recording(), judgments=(judgment,)
        )

    run = Run(
        info=RunInfo(id="run_0", started="", status=Status.COMPLETE),
        suites=(
            Suite(name="s", digest="", cases=cases, systems=tuple(systems), evaluators=(spec,)),
        ),
        trials=tuple(
            trial(system, case, value)
            for system, found in systems.items()
            for case, value in zip(cases, found, strict=True)
            if value is not None
        ),
    )
    listed = [{"id": n, "metric": "m", **rule} for n, rule in enumerate(rules)]
    policy = load_policy({**settings, "rules": listed or [{"metric": "m", "min": 0}]})
    return conclude(
        run.info, within_run(run.arms(), None), policy, advise=Adviser(run.info, policy)
    )


@pytest.fixture(name="decide", scope="session")
def decide_fixture():
    return decide
