"""Evaluators that ask a model. Their rules decide nothing until they have been validated."""

from oloproof.evaluators.judges.builtin import (
    ConversationCompleteness,
    GoalReached,
    Groundedness,
    KnowledgeRetention,
    RelevanceToQuery,
    UserFrustration,
)
from oloproof.evaluators.judges.pairwise import PairwiseJudge
from oloproof.evaluators.judges.rubric import ConversationJudge, RubricJudge
from oloproof.evaluators.judges.template import TemplateJudge, make_judge

JUDGE_TYPES = (
    ConversationJudge,
    RubricJudge,
    TemplateJudge,
    PairwiseJudge,
    ConversationCompleteness,
    KnowledgeRetention,
    UserFrustration,
    GoalReached,
    RelevanceToQuery,
    Groundedness,
)

__all__ = [
    "JUDGE_TYPES",
    "ConversationCompleteness",
    "ConversationJudge",
    "GoalReached",
    "Groundedness",
    "KnowledgeRetention",
    "PairwiseJudge",
    "RelevanceToQuery",
    "RubricJudge",
    "UserFrustration",
    "make_judge",
]
