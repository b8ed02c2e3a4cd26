"""Recorded conversations whose text says what a judge will answer, and what people would."""

import json

import oloproof
from oloproof.evaluators import make_judge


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
