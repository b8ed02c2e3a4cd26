"""Judges that pass or fail by a rubric of the user's own."""

from __future__ import annotations

import inspect
import os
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
        if rubric_text is None and isinstance(rubric_file, str | os.PathLike):
            frame = inspect.currentframe()
            caller = frame.f_back.f_globals.get("__file__") if frame and frame.f_back else None
            rubric_text = read_text(Path(caller or ".").parent / rubric_file, SetupError)
        elif rubric_file is not None or not isinstance(rubric_text, str):
            others = f"; it was given {', '.join(self._arguments)}" if self._arguments else ""
            raise SetupError(
                f"{type(self).__name__} needs either rubric_text (a string) or rubric_file (a path)"
                + others
            )
        self._configure(criterion, rubric_text, PASS_OR_FAIL, scope, settings)


class ConversationJudge(RubricJudge):
    """Passes or fails a whole conversation, or with `scope="turn"` each of its turns."""

    type_name = "conversation_judge"
    needs_conversation = True
