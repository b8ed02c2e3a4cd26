"""Code checks and model judges, and what is needed to write more."""

from oloproof.evaluators.base import Evaluator, evaluator
from oloproof.evaluators.fields import Contains, ExactMatch, JsonSchema, Regex
from oloproof.evaluators.flow import ConversationCompleted, EveryTurn, MaxLatency
from oloproof.evaluators.judges import (
    ConversationCompleteness,
    ConversationJudge,
    GoalReached,
    Groundedness,
    KnowledgeRetention,
    RelevanceToQuery,
    RubricJudge,
    UserFrustration,
    make_judge,
)
from oloproof.evaluators.state import EndState
from oloproof.evaluators.tools import NoToolLoop, ToolCalled, ToolNotCalled, ToolOrder
from oloproof.model.case import NOT_APPLICABLE, Subject, Verdict

__all__ = [
    "NOT_APPLICABLE",
    "Contains",
    "ConversationCompleted",
    "ConversationCompleteness",
    "ConversationJudge",
    "EndState",
    "Evaluator",
    "EveryTurn",
    "ExactMatch",
    "GoalReached",
    "Groundedness",
    "JsonSchema",
    "KnowledgeRetention",
    "MaxLatency",
    "NoToolLoop",
    "Regex",
    "RelevanceToQuery",
    "RubricJudge",
    "Subject",
    "ToolCalled",
    "ToolNotCalled",
    "ToolOrder",
    "UserFrustration",
    "Verdict",
    "evaluator",
    "make_judge",
]
