"""The evaluators, shared by the tests and by evaluate.py."""

import json

from plans import Baseline

from oloproof import system
from oloproof.evaluators import ConversationCompleted, ConversationJudge, ExactMatch


def scripted_judge(request):
    """Stands in for a model, so that the example runs offline. It is still a judge to the gate."""
    plan = request.subject.expected["plan"]
    turns = request.subject.conversation.turns
    strays = [turn.index for turn in turns if plan not in turn.answer]
    if strays:
        return json.dumps({"rationale": f"Answer {strays[0]} is not about {plan}.", "pass": False})
    return json.dumps({"rationale": f"Every answer is about {plan}.", "pass": True})


def conversation_checks(**judge):
    judge = judge or {"provider": scripted_judge}
    return [
        ConversationCompleted(),
        ConversationJudge(criterion="plan_coherent", rubric_file="rubric.md", **judge),
        ExactMatch(criterion="right_plan", field="plan", scope="turn"),
    ]


TURN_CHECKS = [ExactMatch(criterion="turn_right_plan", field="plan")]


@system(name="baseline", version="1")
def baseline_turn(case):
    """One turn as a case of its own: replay what came before, then answer the question."""
    session = Baseline()
    for earlier in case["history"]:
        session.ask(earlier)
    return session.ask(case["question"])
