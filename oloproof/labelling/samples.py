"""Hand out a blind random sample of conversations, and take people's labels on it.

A transcript leaves its run here, so this module also masks it, shows it and writes it down. Labels
come back from the SDK, a sitting or a spreadsheet, and all go through `store_labels`.
"""

from __future__ import annotations

import collections
import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from oloproof.calibration.audits import choose
from oloproof.calibration.labels import Judged, Transcript, labels_by_item
from oloproof.files import OtherHeaders, read_table, read_text
from oloproof.labelling.given import GivenLabels, evaluators_of
from oloproof.model.case import Case, Recording, Trial
from oloproof.model.codec import digest, from_data, to_data
from oloproof.model.conversation import CONVERSATION, read_conversation, write_conversation
from oloproof.model.errors import DatasetError, SetupError
from oloproof.model.run import Run, RunInfo, Suite
from oloproof.model.spec import GOOD_OR_BAD, EvaluatorSpec, choices, read_answer
from oloproof.model.validation import Audit
from oloproof.model.words import count, some, suggest
from oloproof.privacy import Masker, mask_keys
from oloproof.reports.terminal import evidence
from oloproof.reports.wording import judge_id, printable, trial_name
from oloproof.store.labels import Answer, LabelStore, Question
from oloproof.store.project import Project, StoredRun, read_config

_LOG = "log"
"""Stands where a run's id would, for conversations that were read from a file."""
_LARGEST_SHEET = 200_000_000  # bytes
# A sheet with `choices` is an export that has lost its ids, and may be about a judge.
_BY_CASE = OtherHeaders(
    accepts=lambda names: {"case_id", "label"} <= {*names} and "choices" not in names,
    names=frozenset({"label_id", "case_id", "label"}),
)
_CELL = 30_000
"""Excel holds 32,767 characters in a cell, and spills the rest over the following rows."""

# A spreadsheet that expects another separator starts cells after semicolons, tabs and newlines.
_FORMULA = re.compile(r'(\A\s*|[;\t\n]"*)(?=[=+\-@\uff1d\uff0b\uff0d\uff20])')
_FORMULA_GUARD = re.compile(r"""(\A|[;\t\n]"*)'(?='*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
"""The apostrophe that the page's download puts before text which could start a formula."""


@attrs.frozen(kw_only=True)
class ToLabel:
    """One conversation, one turn of it or a pair, to label. It shows neither verdict nor system."""

    label_id: str
    case: Case = attrs.field(repr=False)
    turn: int | None
    transcript: str = attrs.field(repr=False)
    """The whole conversation and the reference, as text."""
    rubric: str = attrs.field(repr=False)
    context: str = attrs.field(repr=False)
    """What else the judge is told, such as the assistant's policy."""
    choices: str
    """The answers allowed, in words."""


@attrs.frozen
class Typed:
    """A label as a person gave it, before it is checked."""

    where: str
    """Its place, for messages."""
    label_id: str
    label: object
    note: str | None = None
    """None leaves in place whatever note they gave before."""
    note_turn: int | None = None


@attrs.frozen
class LabelImport:
    """What storing some labels did."""

    new: int
    known: int
    """How many were stored already."""
    changed: int
    """How many differ from a label that the same person gave earlier."""
    judges: tuple[EvaluatorSpec, ...]


def sample_to_label(
    run: str | os.PathLike[str],
    *,
    criterion: str,
    sample: int = 20,
    seed: int = 0,
    store: str | os.PathLike[str] | None = None,
) -> list[ToLabel]:
    """A random sample of what a judge judged in a run. A larger sample extends a smaller one."""
    project = Project.find(store)
    found = project.resolve(os.fspath(run))
    return draw(project, found, judge_in(found, criterion), sample, seed).to_label()


def add_labels(
    labels: Mapping[str, bool | float | str],
    *,
    by: str,
    replace: bool = False,
    store: str | os.PathLike[str] | None = None,
) -> int:
    """Store labels by `label_id`, all or none, and return how many are new.

    A label unlike one that `by` gave earlier is a conflict, unless `replace` withdraws that one.
    """
    rows = (Typed("labels", label_id, given) for label_id, given in labels.items())
    return store_labels(Project.find(store), rows, by, replace=replace).new


def choose_judge(known: Sequence[EvaluatorSpec], name: str, where: str) -> list[EvaluatorSpec]:
    """The versions of the judge that a criterion or the start of an id names, in their order."""
    named = [spec for spec in known if spec.criterion == name] or [
        spec for spec in known if len(name) >= 6 and spec.fingerprint.startswith(name)
    ]
    if judges := [spec for spec in named if spec.is_judge]:
        return judges
    if named:
        raise SetupError(f'"{name}" is a code evaluator, which needs no labels or validation')
    criteria = {spec.criterion for spec in known if spec.is_judge}
    raise SetupError(f'there is no judge "{name}" in {where}; {suggest(name, criteria)}')


def judge_in(found: StoredRun, name: str | None) -> EvaluatorSpec:
    """What people are asked: by the rubric of the judge with that name, or else good or bad."""
    if name is None:
        return GOOD_OR_BAD
    specs = evaluators_of(arm.suite for arm in found.arms)
    if not specs:
        raise SetupError("no judge has seen these conversations; leave --criterion out")
    judges = {spec.fingerprint: spec for spec in choose_judge(specs, name, found.run.id)}
    if len(judges) > 1:
        ids = some(map(judge_id, judges.values()))
        raise SetupError(f'several judges are named "{name}"; name one by its id: {ids}')
    return judges.popitem()[1]


def log_as_run(name: str, cases: Iterable[Case], redact: tuple[str, ...]) -> StoredRun:
    """A log's conversations as a run that nobody has judged, and that is never stored."""
    recordings = [(case, case.recording) for case in cases if case.recording is not None]
    if not recordings:
        raise DatasetError(f"{name} has no recorded answers to label; name a log or a run")
    planned = tuple(case for case, _ in recordings)
    suite = Suite(name=name, digest="", cases=planned, systems=(_LOG,), evaluators=())
    trials = tuple(
        Trial(suite=name, system=_LOG, case_id=case.id, repeat=case.repeat, recording=recording)
        for case, recording in recordings
    )
    info = RunInfo(id=_LOG, started="", redact=redact)
    return StoredRun(Run(info=info, suites=(suite,), trials=trials))


def _conversations_in(found: StoredRun) -> Iterator[Judged]:
    """What can be labelled good or bad: each trial that did not crash, with no verdict."""
    for arm in found.arms:
        for case in arm.suite.cases:
            trial = arm.trials.get(case.key)
            if trial is not None and trial.recording.error is None:
                transcript = Transcript(case=case, recording=trial.recording)
                yield Judged(key=trial.key, transcript=transcript, item=transcript.item, answer="")


class Sample:
    """Transcripts of one run to put to people, by the ids of their questions.

    The store knows of them only after `record`, so a large sample costs little until it is used.
    """

    def __init__(
        self,
        project: Project,
        found: StoredRun,
        judge: EvaluatorSpec,
        drawn: Iterable[Judged],
        audits: Iterable[Audit] = (),
    ) -> None:
        self.project = project
        self.found = found
        self.judge = judge
        self.drawn = {_question_id(found, judge, verdict): verdict for verdict in drawn}
        self.masker = Masker([*found.run.info.redact, *read_config(project.root).redact])
        self.rubric = self.masker.text(judge.rubric)
        self.context = self.masker.text(judge.context)
        self._audits = list(audits)

    def record(self, ids: Iterable[str]) -> None:
        """Store the audits and these questions, so that their labels can be taken at any time."""
        info = self.found.run.info
        questions = [self._question(label_id) for label_id in ids]
        # The transcripts are stored too, so that they can be read after the run or log has gone.
        without_keys = Masker()
        transcripts = {
            question.item: {
                **write_transcript(masked(self.drawn[question.id].transcript, without_keys)),
                "redact": info.redact,
            }
            for question in questions
        }
        with LabelStore(self.project.store) as store:
            store.ask(self.judge, info.id, questions, self._audits, transcripts)
        self._audits = []

    def _question(self, label_id: str) -> Question:
        verdict = self.drawn[label_id]
        transcript = verdict.transcript
        suite, system, _, _ = verdict.key
        run_id = self.found.run.id
        source = suite if run_id == _LOG else f"{run_id}:{system}"
        turn = "" if transcript.turn is None else f" turn {transcript.turn}"
        return Question(
            id=label_id,
            fingerprint=self.judge.fingerprint,
            item=verdict.item,
            conversation=transcript.conversation,
            verdict=verdict.answer,
            place=printable(f"{source} {trial_name(transcript.case)}{turn}"),
            case_id=printable(transcript.case.id),
        )

    def shown(self, label_id: str) -> tuple[Case, list[Recording]]:
        """A transcript as people may see it: one conversation, or the A and B of a pair."""
        verdict = self.drawn[label_id]
        transcript = masked(verdict.transcript, self.masker)
        if transcript.baseline is None:
            return transcript.case, [transcript.recording]
        recordings = {"candidate": transcript.recording, "baseline": transcript.baseline}
        return transcript.case, [recordings[side] for side in sides_of(verdict.item).values()]

    def to_label(self) -> list[ToLabel]:
        """Record the whole sample, and give each of its transcripts as text."""
        self.record(self.drawn)
        return [self._to_label(label_id) for label_id in self.drawn]

    def _to_label(self, label_id: str) -> ToLabel:
        case, recordings = self.shown(label_id)
        texts = [evidence(case, recording) for recording in recordings]
        if len(texts) == 2:
            texts = [f"Conversation {side}\n{text}" for side, text in zip("AB", texts, strict=True)]
        return ToLabel(
            label_id=label_id,
            case=case,
            turn=self.drawn[label_id].transcript.turn,
            transcript="\n\n".join(texts),
            rubric=self.rubric,
            context=self.context,
            choices=choices(self.judge),
        )


def draw(project: Project, found: StoredRun, judge: EvaluatorSpec, size: int, seed: int) -> Sample:
    """Draw `size` distinct transcripts. A sample of a judge's verdicts is also an audit."""
    if size < 1:
        raise SetupError(f"the sample must be 1 or more; found {size}")
    audits: list[Audit] = []
    if judge.is_judge:
        given = GivenLabels(project)
        earlier = given.audits(judge), labels_by_item(judge, given.for_the_gate([judge]))
        asked, audits = choose(found.run.id, found.arms, judge, size, seed, *earlier)
    else:
        distinct = {verdict.item: verdict for verdict in _conversations_in(found)}
        # This is the order of an audit, so a later judge's sample is of the same conversations.
        order = sorted(distinct, key=lambda item: digest([seed, item]))
        asked = {item: distinct[item] for item in order[:size]}
    if not asked:
        lacking = f'verdict on "{judge.criterion}"' if judge.is_judge else "answered conversation"
        raise SetupError(f"{found.run.id} has no {lacking} to label; use another run")
    return Sample(project, found, judge, asked.values(), audits)


def _question_id(found: StoredRun, judge: EvaluatorSpec, verdict: Judged) -> str:
    """The `label_id` under which people are asked about a transcript."""
    transcript = verdict.transcript
    # A masked bundle has the run's id and other transcripts, so its questions need other ids. So
    # does a log that was edited.
    apart = [verdict.item] if transcript.is_masked or not judge.is_judge else []
    question = digest([verdict.key, transcript.turn, judge.fingerprint, *apart])
    return f"{found.run.id}-{question[:16]}"


def person(name: str) -> str:
    """A labeller's name, as it is stored."""
    plain = " ".join(printable(name).split())
    if not plain:
        raise SetupError("the name is empty; say who did this, as in --by NAME")
    return plain


def store_labels(
    project: Project, rows: Iterable[Typed], by: str, *, replace: bool = False
) -> LabelImport:
    """Store labels with their notes, all or none."""
    by = person(by)
    problems = []
    answers: dict[str, Answer] = {}
    firsts: dict[str, tuple[str, str]] = {}
    with LabelStore(project.store) as store:
        asked = store.asked()
        for row in rows:
            key = str(row.label_id).casefold()
            if key not in asked:
                problems.append(
                    f'{row.where}: label_id "{row.label_id!s:.60}" was not sampled in '
                    f"{project.store}; restore the cell, or repeat the export here first"
                )
                continue
            judge, item = asked[key]
            label = read_answer(judge, row.label)
            if label is None:
                typed = f"{row.label!s:.60}"
                problems.append(f'{row.where}: the label is "{typed}"; give {choices(judge)}')
                continue
            first, place = firsts.setdefault(key, (label, row.where))
            if first != label:
                both = f"{label}, and {first} at {place}"
                problems.append(f"{row.where}: {key} is labelled {both}; keep one")
            if judge.scope == "pair":  # A and B become the sides that were shown as those.
                label = sides_of(item).get(label, label)
            answers[key] = _with_note(answers.get(key, Answer(label)), row)
        _refuse(problems)
        new, changed = store.add(answers, by, replace=replace)
    judges = {judge.fingerprint: judge for judge, _ in (asked[key] for key in answers)}
    return LabelImport(new, len(answers) - new, changed, tuple(judges.values()))


def _refuse(problems: Sequence[str]) -> None:
    """Raise DatasetError if anything is wrong with some labels."""
    if problems:
        ending = f"{count(len(problems), 'problem')}, so no label was stored"
        raise DatasetError("\n".join([*problems[:10], ending]))


def _with_note(answer: Answer, row: Typed) -> Answer:
    """Where two rows have a note on one transcript, both are kept."""
    if row.note is None:
        return answer
    note = mask_keys(row.note.strip()).encode(errors="backslashreplace").decode()
    if answer.note and answer.note != note:
        turn = row.note_turn if row.note_turn == answer.note_turn else None
        return Answer(answer.label, f"{answer.note}\n{note}", turn)
    return Answer(answer.label, note, row.note_turn if note else None)


def masked(transcript: Transcript, masker: Masker) -> Transcript:
    """A copy that may leave the store. It is marked if what people labelled has changed."""
    case = transcript.case
    copy = attrs.evolve(
        transcript,
        case=masker.record(attrs.evolve(case, recording=None)),
        recording=masker.record(transcript.recording),
        baseline=masker.record(transcript.baseline),
    )
    if (copy.case.input, copy.case.expected) == (case.input, case.expected):
        return copy
    return attrs.evolve(copy, recording=attrs.evolve(copy.recording, masked=True))


def sides_of(item: str) -> dict[str, str]:
    """Which of a pair is shown as A and which as B: a coin toss that is the same every time."""
    if int(digest(["side", item]), 16) % 2:
        return {"A": "candidate", "B": "baseline"}
    return {"A": "baseline", "B": "candidate"}


def write_transcript(transcript: Transcript) -> dict[str, Any]:
    data: dict[str, Any] = {} if transcript.turn is None else {"turn": transcript.turn}
    data["case"] = to_data(attrs.evolve(transcript.case, recording=None))
    data["recording"] = _write_recording(transcript.recording)
    if transcript.baseline is not None:
        data["baseline"] = _write_recording(transcript.baseline)
    return data


def read_transcript(data: dict[str, Any]) -> Transcript:
    """Raises ValueError, KeyError, TypeError or SystemContractError on other data."""
    recording = _read_recording(data["recording"])
    turn = data.get("turn")
    turns = len(recording.conversation.turns) if recording.conversation else 0
    if turn is not None and not (type(turn) is int and 1 <= turn <= turns):
        raise ValueError(f"its conversation has no turn {turn!r:.20}")
    return Transcript(
        case=from_data(data["case"], Case),
        recording=recording,
        turn=turn,
        baseline=_read_recording(data["baseline"]) if "baseline" in data else None,
    )


def _write_recording(recording: Recording) -> dict[str, Any]:
    # The system's version would tell a reader of a pair which side is which.
    plain = attrs.evolve(recording, conversation=None, version=None, seconds=None, traceback=None)
    data: dict[str, Any] = to_data(plain)
    if recording.conversation is not None:
        data[CONVERSATION] = write_conversation(recording.conversation)
    return data


def _read_recording(data: dict[str, Any]) -> Recording:
    payload = data.get(CONVERSATION)
    conversation = None if payload is None else read_conversation(payload, None)
    return attrs.evolve(from_data(data, Recording), conversation=conversation)


def write_sheet(items: Iterable[ToLabel]) -> bytes:
    """A CSV file whose cells any spreadsheet opens as text."""
    rows = [_cells(item) for item in items]
    file = io.StringIO()
    writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue().encode("utf-8-sig")  # Without the mark, Excel guesses the encoding.


def _cells(item: ToLabel) -> dict[str, str]:
    """A text too long for one cell goes on in columns named `NAME_2`, `NAME_3`."""
    texts = {
        "label_id": item.label_id,
        "case_id": item.case.id,
        "turn": str(item.turn or ""),
        "rubric": item.rubric,
        "context": item.context,
        "transcript": item.transcript,
        "choices": item.choices,
    }
    cells = {}
    for name, text in texts.items():
        for number, start in enumerate(range(0, len(text), _CELL), 1):
            inert = _FORMULA.sub(r"\1'", printable(text[start : start + _CELL]))
            cells[f"{name}_{number}" if start else name] = inert
    return cells | {"label": "", "note": ""}


def read_sheet(path: Path) -> tuple[list[Typed], bool]:
    """Every row, the blank ones too, and whether they name cases for want of a `label_id`."""
    text = read_text(path, DatasetError, _LARGEST_SHEET)
    table = list(read_table(text, str(path), ("label_id", "label"), _BY_CASE))
    if not any(row["label"] for _, row in table):
        raise DatasetError(f"{path}: its label column is empty; fill it in and save the file")
    return [_typed(f"{path}:{line}", row) for line, row in table], "label_id" not in table[0][1]


def _typed(where: str, row: Mapping[str, str]) -> Typed:
    turn = row.get("note_turn", "")
    if turn and not re.fullmatch(r"[1-9][0-9]{0,5}", turn):
        _refuse([f'{where}: note_turn is "{turn:.60}"; give a number from 1, or nothing'])
    note = _FORMULA_GUARD.sub(r"\1", row.get("note") or row.get("notes", ""))
    name = row["label_id" if "label_id" in row else "case_id"]
    return Typed(where, name, row["label"], note or None, int(turn) if turn else None)


def with_label_ids(rows: Iterable[Typed], project: Project, found: StoredRun) -> list[Typed]:
    """Give rows that name a case the question about its one conversation instead."""
    masker = Masker(found.run.info.redact)  # An id may be typed as it was printed, which is masked.
    by_case: dict[str, dict[str, Judged]] = collections.defaultdict(dict)
    for one in _conversations_in(found):
        by_case[masker.id(one.transcript.case.id)].setdefault(one.item, one)
    problems = []
    chosen = []
    for row in rows:
        name = masker.id(row.label_id)
        if name not in by_case:
            lack = f'{found.run.id} has no answered case "{name:.60}"'
            problems.append(f"{row.where}: {lack}; {suggest(name, by_case)}")
        elif len(by_case[name]) > 1:
            problems.append(
                f'{row.where}: case "{name:.60}" has {len(by_case[name])} conversations; name one '
                "system with --run RUN:SYSTEM, or start from: oloproof labels export"
            )
        else:
            chosen += [(row, one) for one in by_case[name].values()]
    _refuse(problems)
    sample = Sample(project, found, GOOD_OR_BAD, (one for _, one in chosen))
    sample.record(sample.drawn)
    return [attrs.evolve(row, label_id=_question_id(found, GOOD_OR_BAD, x)) for row, x in chosen]
