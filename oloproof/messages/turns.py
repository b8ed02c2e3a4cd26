"""What the readers of traces still import."""

from typing import Any

from oloproof.messages.fold import retrieval_of as retrieval_of

Step = Any
turn_of: Any = None
