"""Code checks and model judges, and what is needed to write more."""

from oloproof.evaluators.base import Evaluator, evaluator
from oloproof.evaluators.checks.answers import (
    Contains,
    ExactMatch,
    JsonMatch,
    JsonSchema,
    NeverSays,
    NumberMatch,
    Regex,
)
from oloproof.evaluators.checks.conversation import (
    ConversationCompleted,
    EndState,
    EveryTurn,
    MaxCost,
    MaxLatency,
    MaxTokens,
)
from oloproof.evaluators.checks.tools import (
    NoToolError,
    NoToolLoop,
    ToolCalled,
    ToolNotCalled,
    ToolOrder,
    ToolsMatch,
)
from oloproof.evaluators.judges.pairwise import PairwiseJudge
from oloproof.evaluators.judges.rubrics import (
    ConversationCompleteness,
    ConversationJudge,
    ExpectedOutcome,
    GoalReached,
    Groundedness,
    KnowledgeRetention,
    RelevanceToQuery,
    RubricJudge,
    UserFrustration,
    make_judge,
)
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
    "ExpectedOutcome",
    "GoalReached",
    "Groundedness",
    "JsonMatch",
    "JsonSchema",
    "KnowledgeRetention",
    "MaxCost",
    "MaxLatency",
    "MaxTokens",
    "NeverSays",
    "NoToolError",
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

_PUBLIC = [globals()[name] for name in __all__]
BUILT_IN_TYPES = tuple(kind for kind in _PUBLIC if hasattr(kind, "type_name"))
"""The evaluator types that a marker or oloproof.yaml can name."""
