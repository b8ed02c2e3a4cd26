"""Traces to conversations.

`otel` and `platforms` turn each export into `spans`. `sessions` groups those into turns, and
`turns` makes each turn's spans into one reply for the fold.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from oloproof.datasets.protocol import Outcome, Refusal, Row
from oloproof.datasets.traces.spans import Span


class TraceFormat:
    """The base of the formats whose rows hold spans.

    Spans may come from any number of files, in any order, and one that is sent twice counts once.
    """

    across_files = True

    def spans(self, row: Row) -> Iterator[Span]:
        """The spans in one row. Raises ValueError."""
        raise NotImplementedError

    def finish(self, spans: list[Span]) -> None:
        """Change the spans in ways that only the whole export can decide."""

    def read(self, rows: Sequence[Row]) -> Iterator[Outcome]:
        # Every run asks these formats about its rows, and few go on to need this.
        from oloproof.datasets.traces.sessions import conversations_in

        traces: dict[str, dict[str, Span]] = {}
        for row in rows:
            try:
                for span in self.spans(row.decoded()):
                    traces.setdefault(span.trace_id, {})[span.id] = span
            except ValueError as error:
                yield Refusal(row.where, error)
            row.clear()  # The spans have what is needed, and an export can be large.
        self.finish([span for spans in traces.values() for span in spans.values()])
        yield from conversations_in(traces)
