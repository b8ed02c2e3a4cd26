"""The evaluator types that a marker or oloproof.yaml can name."""

from oloproof.evaluators import (
    Contains,
    ConversationCompleted,
    EndState,
    EveryTurn,
    ExactMatch,
    JsonMatch,
    JsonSchema,
    MaxCost,
    MaxLatency,
    MaxTokens,
    NoToolLoop,
    NumberMatch,
    Regex,
    ToolCalled,
    ToolNotCalled,
    ToolOrder,
    ToolsMatch,
)
from oloproof.evaluators.judges import JUDGE_TYPES

BUILT_IN_TYPES = (
    ConversationCompleted,
    ExactMatch,
    Contains,
    Regex,
    NumberMatch,
    JsonMatch,
    JsonSchema,
    ToolCalled,
    ToolNotCalled,
    ToolOrder,
    ToolsMatch,
    NoToolLoop,
    EndState,
    MaxLatency,
    MaxTokens,
    MaxCost,
    EveryTurn,
    *JUDGE_TYPES,
)
