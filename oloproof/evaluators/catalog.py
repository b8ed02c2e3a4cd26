"""The evaluator types that a marker or oloproof.yaml can name."""

from oloproof.evaluators import (
    Contains,
    ConversationCompleted,
    EndState,
    EveryTurn,
    ExactMatch,
    JsonSchema,
    MaxLatency,
    NoToolLoop,
    Regex,
    ToolCalled,
    ToolNotCalled,
    ToolOrder,
)
from oloproof.evaluators.judges import JUDGE_TYPES

BUILT_IN_TYPES = (
    ConversationCompleted,
    ExactMatch,
    Contains,
    Regex,
    JsonSchema,
    ToolCalled,
    ToolNotCalled,
    ToolOrder,
    NoToolLoop,
    EndState,
    MaxLatency,
    EveryTurn,
    *JUDGE_TYPES,
)
