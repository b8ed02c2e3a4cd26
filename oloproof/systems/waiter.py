"""Call sync and async code alike, without loading asyncio for sync code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from oloproof.systems.loop import Errand


class Waiter:
    """`wait(value)` gives the value, or what it gives when awaited."""

    _errand: Errand | None = None

    def __call__(self, value: Any) -> Any:
        if not hasattr(type(value), "__await__"):
            return value
        if self._errand is None:
            from oloproof.systems.loop import Errand

            self._errand = Errand()
        return self._errand.wait(value)

    def cancel(self) -> None:
        if self._errand is not None:
            self._errand.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._errand is not None:
            if kind is not None:
                self._errand.cancel()
            self._errand.close()
