"""What HttpChat still imports."""

from oloproof.messages.fold import ReplyMapping as ReplyMapping


def ending(reason: object) -> dict[str, object]:
    return {} if reason in (None, "stop") else {"finish_reason": reason}
