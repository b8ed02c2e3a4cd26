"""Recorded conversations whose text says what a judge will answer, and what people would."""

import json

import oloproof
from oloproof.advice import Adviser
from oloproof.calibration.audits import arm_digest, case_digest
from oloproof.calibration.labels import identity
from oloproof.calibration.trust import count_patterns
from oloproof.evaluators import make_judge
from oloproof.gate.conclude import conclude
from oloproof.gate.pairing import within_run
from oloproof.gate.policy import load_policy
from oloproof.model.case import Case, Judgment, Recording, Trial
from oloproof.model.run import Run, RunInfo, Status, Suite
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Audit, Draw, Label, Validation


def parrot(request):
    verdict = json.loads(request.subject.output["answer"].partition(" #")[0])
    return json.dumps({"rationale": "SECRET REASON", "value": verdict})


def judge(instructions="Is {{ conversation }} good?", **options):
    return make_judge(name="good", instructions=instructions, provider=parrot, **options)


def row(case_id, *pairs):
    """Each pair is the judge's value and people's, for one turn."""
    messages = [
        {"role": role, "content": text}
        for verdict, _ in pairs
        for role, text in (("user", "hi"), ("assistant", f"{json.dumps(verdict)} #{case_id}"))
    ]
    return {"id": case_id, "messages": messages, "metadata": {"truth": [p for _, p in pairs]}}


def run(pairs, evaluator=None, prefix="c", rows=None, **options):
    rows = rows or [row(f"{prefix}{n}", pair) for n, pair in enumerate(pairs)]
    return oloproof.evaluate(
        system=None, dataset=rows, evaluators=[evaluator or judge()], **options
    )


def truth(item):
    return item.case.metadata["truth"][(item.turn or 1) - 1]


def label(sample=1000, by="model", answer=truth, reference="latest"):
    items = oloproof.sample_to_label(reference, criterion="good", sample=sample)
    return oloproof.add_labels({item.label_id: answer(item) for item in items}, by=by)


AGREEING = [(True, True)] * 12 + [(False, False)] * 12

SPEC = EvaluatorSpec(criterion="good", type_name="t", fingerprint="f", is_judge=True)


def built(verdicts, baseline=None, tags=None, spec=SPEC, **info):
    """A run made by hand, from one verdict a case: True, False, a score or None for missing."""
    cases = tuple(
        Case(id=f"c{n}", input=n, metadata={"tag": tags[n]} if tags else {})
        for n in range(len(verdicts))
    )
    systems = {"candidate": verdicts} | ({"baseline": baseline} if baseline else {})
    field = "score" if spec.score_range else "passed"
    trials = tuple(
        Trial(
            suite="s",
            system=system,
            case_id=case.id,
            recording=Recording(),
            judgments=(Judgment(criterion="good", **{field: verdict}),),
        )
        for system, found in systems.items()
        for case, verdict in zip(cases, found, strict=True)
        if verdict is not None
    )
    suite = Suite(name="s", digest="", cases=cases, systems=tuple(systems), evaluators=(spec,))
    info = RunInfo(id="run_0", started="", status=Status.COMPLETE, **info)
    return Run(info=info, suites=(suite,), trials=trials)


def counts(both=0, only_people=0, only_judge=0, neither=0):
    """(judge, people) pairs, by who passed them."""
    passed = [(True, True)] * both + [(False, True)] * only_people
    return passed + [(True, False)] * only_judge + [(False, False)] * neither


def record(pairs=(), audited=None, answers=(), spec=SPEC):
    """Labels from other runs, and an audit: people's `answers` by case number, None if skipped."""

    def word(value):
        return str(value) if spec.score_range else "pass" if value else "fail"

    items = {f"i{n}": pair for n, pair in enumerate(pairs)}
    audits = ()
    if audited:
        arm = audited.arms()[0]
        verdicts = {n: arm.trials[f"c{n}", 0].judgments[0].passed for n in answers}
        item = {n: identity(arm.suite.cases[n], Recording(), None) for n in answers}
        items |= {item[n]: (verdicts[n], x) for n, x in answers.items() if x is not None}
        draws = (
            Draw(case=case_digest(f"c{n}"), item=item[n], judge=word(verdicts[n])) for n in answers
        )
        key = arm_digest(audited.id, arm)
        audits = (Audit(arm=key, seed=0, n_verdicts=len(arm.trials), draws=tuple(draws)),)
    labels = tuple(
        Label(item=item, conversation=item, by="model", judge=word(said), people=word(people))
        for item, (said, people) in items.items()
    )
    return Validation(
        criterion="good",
        fingerprint="f",
        parts={},
        validated_by="model",
        validated_at="",
        labellers=("model",),
        metrics={"good": count_patterns(spec, "good", labels)},
        labels=labels,
        audits=audits,
    )


def gated(run, records, rule, advise=False, **settings):
    said = {key: value for key, value in settings.items() if value is not None}
    policy = load_policy({"rules": [{"metric": "good", **rule}], **said})
    adviser = Adviser(run.info, policy, records) if advise else None
    return conclude(run.info, within_run(run.arms(), None), policy, records, advise=adviser)
