"""Code checks and model judges, and what is needed to write more."""

from oloproof.evaluators.base import Evaluator, evaluator
from oloproof.evaluators.fields import (
    Contains,
    ExactMatch,
    JsonMatch,
    JsonSchema,
    NumberMatch,
    Regex,
)
from oloproof.evaluators.flow import ConversationCompleted, EveryTurn, MaxLatency
from oloproof.evaluators.judges import (
    ConversationCompleteness,
    ConversationJudge,
    GoalReached,
    Groundedness,
    KnowledgeRetention,
    PairwiseJudge,
    RelevanceToQuery,
    RubricJudge,
    UserFrustration,
    make_judge,
)
from oloproof.evaluators.spending import MaxCost, MaxTokens
from oloproof.evaluators.state import EndState
from oloproof.evaluators.tools import NoToolLoop, ToolCalled, ToolNotCalled, ToolOrder
from oloproof.evaluators.trajectory import ToolsMatch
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
    "JsonMatch",
    "JsonSchema",
    "KnowledgeRetention",
    "MaxCost",
    "MaxLatency",
    "MaxTokens",
    "NoToolLoop",
    "NumberMatch",
    "PairwiseJudge",
    "Regex",
    "RelevanceToQuery",
    "RubricJudge",
    "Subject",
    "ToolCalled",
    "ToolNotCalled",
    "ToolOrder",
    "ToolsMatch",
    "UserFrustration",
    "Verdict",
    "evaluator",
    "make_judge",
]
