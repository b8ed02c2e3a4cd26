"""Judges that pass or fail by a rubric of the user's own."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from oloproof.evaluators.judges.base import Judge
from oloproof.evaluators.judges.scale import PASS_OR_FAIL
from oloproof.model.errors import SetupError
from oloproof.model.files import read_text


class RubricJudge(Judge):
    """Passes or fails a case's output, given its input. It needs no conversation.

    `rubric_file` is relative to the file that names it. `settings` choose the model: `provider`,
    `model`, `base_url`, `api_key_env` and the others in docs/judges.md.
    """

    type_name = "rubric_judge"

    def __init__(
        self,
        *,
        criterion: str | None = None,
        rubric_text: str | None = None,
        rubric_file: str | os.PathLike[str] | None = None,
        scope: str = "case",
        **settings: Any,
    ) -> None:
        rubric = read_rubric(self, rubric_text, rubric_file, self._arguments)
        self._configure(criterion, rubric, PASS_OR_FAIL, scope, settings)


class ConversationJudge(RubricJudge):
    """Passes or fails a whole conversation, or with `scope="turn"` each of its turns."""

    type_name = "conversation_judge"
    needs_conversation = True


def read_rubric(judge: Judge, text: object, file: object, given: Collection[str]) -> str:
    """Call this straight from `__init__`: the file is relative to the module that called that."""
    if text is None and isinstance(file, str | os.PathLike):
        caller = sys._getframe(2).f_globals.get("__file__")
        return read_text(Path(caller or ".").parent / file, SetupError)
    if file is not None or not isinstance(text, str):
        others = f"; it was given {', '.join(given)}" if given else ""
        raise SetupError(
            f"{type(judge).__name__} needs either rubric_text (a string) or rubric_file (a path)"
            + others
        )
    return text
