"""One person's sitting at `oloproof review`, and the server that shows it to them."""

from __future__ import annotations

import functools
import secrets
import shlex
import socket
import sys
import threading
from collections.abc import Collection
from typing import Any

import attrs
from werkzeug import Request, Response
from werkzeug.exceptions import BadRequest, Forbidden, HTTPException, NotFound
from werkzeug.serving import WSGIRequestHandler, make_server

from oloproof.calibration.audits import FEWEST_LABELS, can_audit, find_audit, sample_reaching
from oloproof.gate.conclude import conclude
from oloproof.gate.judged import AUDIT_NEEDED, JUDGE_MATTERS
from oloproof.gate.pairing import within_run
from oloproof.gate.policy import Policy
from oloproof.labelling import samples
from oloproof.labelling.given import GivenLabels
from oloproof.labelling.samples import Sample, Typed, sides_of
from oloproof.model.codec import compact_json, digest
from oloproof.model.errors import DatasetError, OloproofError
from oloproof.model.result import Decision, State
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Validation
from oloproof.model.words import some
from oloproof.reports.html import review_html
from oloproof.reports.html.cases import question_data, task_data
from oloproof.reports.wording import judge_id
from oloproof.store.labels import LabelStore
from oloproof.store.project import Project, StoredRun

Data = dict[str, Any]

FIRST_SAMPLE = 60
_LABELS_HELP = {AUDIT_NEEDED, JUDGE_MATTERS, "interval_overlaps_threshold"}
_LOOPBACK = "127.0.0.1"
_PORTS = range(20_000, 30_000)
_LARGEST_REQUEST = 1_000_000  # bytes
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def next_commands(
    project: Project, judge: EvaluatorSpec, by: str, reference: str
) -> list[tuple[str, str]]:
    """What to type once labels are given on a run or a log, each with what it is for."""
    if not judge.is_judge:
        sort = f"oloproof failures {shlex.quote(reference)} --model MODEL"
        draft = "oloproof evaluators draft CRITERION --model MODEL --out rubric.md"
        return [
            ("Read the labels and notes", "oloproof labels list"),
            ("Have a model sort the notes into themes", sort),
            ("Have it draft a judge's rubric from them", draft),
        ]
    is_newest = GivenLabels(project).versions(judge.criterion)[:1] == [judge]
    name = judge.criterion if is_newest else judge_id(judge)
    command = shlex.join(["oloproof", "evaluators", "validate", name, "--by", by])
    return [("Measure the judge against the labels", command)]


@attrs.frozen
class Progress:
    """Where the labelling stands."""

    size: int
    """The sample to label up to: the first, or else the next at which an audit is decided."""
    settled: bool
    """Whether to stop, since the rules are decided or no more labels on this run could help."""
    message: str


@attrs.define
class Sitting:
    """Nothing that this gives out has a verdict, a system's name or another person's label."""

    project: Project
    found: StoredRun
    judge: EvaluatorSpec
    by: str = attrs.field(converter=samples.person)
    reference: str
    """What the person typed to name the run or the log."""
    first_size: int | None
    """With none, an audit that was begun goes on to its next size."""
    seed: int
    policy: Policy
    sample: Sample = attrs.field(init=False)
    _committed: dict[str, Data] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        given = GivenLabels(self.project)
        own = (label for label in given.committed(self.judge) if label.by == self.by)
        self._committed = {label.item: {"label": label.people} for label in own}
        size = self.first_size
        if size is None:
            size = self.progress().size if given.audits(self.judge) else FIRST_SAMPLE
        self._take(samples.draw(self.project, self.found, self.judge, size, self.seed))

    def _take(self, sample: Sample) -> None:
        sample.record(())
        self.sample = sample

    def _larger(self, progress: Progress) -> Sample:
        now = len(self.sample.drawn)
        size = progress.size if progress.size > now else 2 * now
        return samples.draw(self.project, self.found, self.judge, size, self.seed)

    def resume(self) -> None:
        """Go on with the larger sample that an earlier sitting had begun."""
        while (done := len(self.labels())) == len(self.sample.drawn):
            larger = self._larger(self.progress())
            if len(self.labels(larger)) == done:
                return
            self._take(larger)

    def grow(self) -> None:
        """Extend a sample that is fully labelled, so a second tab cannot do it again."""
        if len(self.labels()) == len(self.sample.drawn):
            self._take(self._larger(self.progress()))

    def labels(self, sample: Sample | None = None) -> dict[str, Data]:
        """This person's labels on the sample, by question, whichever tab or process took them."""
        said = dict(self._committed)
        with LabelStore(self.project.store) as store:
            for one in store.listed():
                if one.by == self.by and self.judge.matches(one.judge.fingerprint):
                    note = self.sample.masker.text(one.note)
                    said[one.item] = {"label": one.answer, "note": note, "turn": one.note_turn}
        return {
            label_id: found | {"label": self._as_shown(found["label"], verdict.item)}
            for label_id, verdict in (sample or self.sample).drawn.items()
            if (found := said.get(verdict.item))
        }

    def _as_shown(self, answer: str, item: str) -> str:
        """A pair's answer is stored as the side that won, which the page must not know."""
        if self.judge.scope != "pair":
            return answer
        return {side: letter for letter, side in sides_of(item).items()}.get(answer, answer)

    def state(self) -> Data:
        return {"ids": list(self.sample.drawn), "labels": self.labels()}

    def questions(self, ids: Collection[str]) -> dict[str, Data]:
        """They are recorded too, so that their labels can be imported with no server."""
        sample = self.sample
        sample.record(ids)
        return {x: question_data(*sample.shown(x), sample.drawn[x].transcript.turn) for x in ids}

    def page(self, *, to_send: bool = False) -> bytes:
        """The page that a server backs, or else one that holds every conversation itself."""
        task = task_data(self.judge, rubric=self.sample.rubric, context=self.sample.context)
        data = {"by": self.by, **task, **self.state()}
        if self.judge.scope == "case":
            data["drawn_from"] = sum(len(arm.trials) for arm in self.found.arms)
        if to_send:
            data["questions"] = self.questions(self.sample.drawn)
        return review_html(data).encode(errors="backslashreplace")

    def save(self, typed: Typed) -> None:
        """A label of None takes this person's label back."""
        if typed.label is None:
            with LabelStore(self.project.store) as store:
                store.withdraw(typed.label_id, self.by)
            return
        self.sample.record([typed.label_id])
        samples.store_labels(self.project, [typed], self.by, replace=True)

    def ending(self) -> Data:
        """Whether to stop, how many `more` could be labelled, and what comes next."""
        progress = self.progress()
        more = len(self._larger(progress).drawn) - len(self.sample.drawn)
        advice = progress.message if more or self.judge.is_judge else ""
        return {
            "settled": progress.settled,
            "advice": self.sample.masker.text(advice),
            "more": more,
            "commands": next_commands(self.project, self.judge, self.by, self.reference),
        }

    def progress(self) -> Progress:
        """How the labels given so far leave the policy's `min` and `max` rules on the judge.

        With no such rule there is nothing to settle, and a sample that is finished is enough.
        """
        judge = self.judge
        found = self.found
        if not judge.is_judge:
            message = "You can stop here. If the last few still surprised you, label some more."
            return Progress(0, True, message)
        if not can_audit(judge):
            return Progress(FIRST_SAMPLE, True, "The next step is to validate the judge.")
        known = [*GivenLabels(self.project).for_the_gate([judge]), *found.run.validations]
        metric = judge.deciding[0]
        audits = {
            (arm.suite.name, arm.system): find_audit(found.run.id, arm, judge, metric, known, 1)
            for arm in found.arms
            if any(judge.matches(spec.fingerprint) for spec in arm.suite.evaluators)
        }
        size_of = functools.partial(sample_reaching, found.arms, judge, self.seed)
        now = size_of({key: len(x.values) + len(x.unreached) for key, x in audits.items()})
        has_looks = any(audit.ahead or audit.has_grown for audit in audits.values())
        if not has_looks and now < (everything := size_of(dict.fromkeys(audits, sys.maxsize))):
            message = f"An audit needs {FEWEST_LABELS} labels or more."
            return Progress(min(FIRST_SAMPLE, everything), False, message)
        decisions = self._decisions(known)
        undecided = [x for x in decisions if x.state is State.INSUFFICIENT_EVIDENCE]
        waiting = {(x.measured.suite, x.system) for x in undecided if _LABELS_HELP & {*x.reasons}}
        if not decisions:
            waiting = {key for key, audit in audits.items() if audit.unreached or audit.beyond}
        looks = {key: x.ahead[0].draws for key, x in audits.items() if key in waiting and x.ahead}
        if size := size_of(looks):
            message = f"It is not settled yet. Label on to {size:,}, where it is next decided."
            return Progress(size, False, message)
        return Progress(now, True, _why_to_stop(decisions, undecided))

    def _decisions(self, known: list[Validation]) -> list[Decision]:
        """The decisions that an audit of this judge bears on."""
        policy = self.policy
        arms = self.found.arms
        metrics = self.judge.metrics
        rules = tuple(
            rule
            for rule in policy.rules
            if rule.kind in ("min", "max")
            and any(x.name in metrics for arm in arms for x in policy.named(rule, arm.suite))
        )
        if not rules:
            return []
        info = self.found.run.info
        pairing = within_run(arms, None if self.found.system else info.baseline)
        # `report_only` may name a check of a baseline, which is not here.
        result = conclude(info, pairing, attrs.evolve(policy, rules=rules, report_only={}), known)
        return [decision for decision in result.decisions if decision.metric in metrics]


def _why_to_stop(decisions: list[Decision], undecided: list[Decision]) -> str:
    if not decisions:
        return "This sample is finished. If a rule needs more labels, the gate will say how many."
    if undecided:
        names = some(dict.fromkeys(decision.rule_id for decision in undecided))
        return f"You can stop: more labels on this run cannot settle {names}. The gate says why."
    states = dict.fromkeys(f"{decision.rule_id} is {decision.state}" for decision in decisions)
    return f"You can stop, as it is settled: {some(states)}."


class _Unlogged(WSGIRequestHandler):
    def log(self, *_: Any) -> None:
        """Each request has the token in it, and is of no interest to the person labelling."""


def _listen(sitting: Sitting) -> socket.socket:
    """A person gets the same port each time in a project, if it is free.

    A browser keeps unsaved labels by port, so only then can it save them after a restart.
    """
    number = int(digest([str(sitting.project.store), sitting.by]), 16)
    try:
        return socket.create_server((_LOOPBACK, _PORTS[number % len(_PORTS)]))
    except OSError:
        return socket.create_server((_LOOPBACK, 0))


class ReviewServer:
    """Listens from the moment it is made, to this machine only, and only with the token."""

    def __init__(self, sitting: Sitting) -> None:
        self._sitting = sitting
        self._token = secrets.token_urlsafe(24)
        self._one_at_a_time = threading.Lock()
        # Werkzeug would exit the process if it could not bind a socket of its own.
        with _listen(sitting) as listener:
            port = listener.getsockname()[1]
            self._server = make_server(
                _LOOPBACK,
                port,
                Request.application(self._respond),
                threaded=True,
                request_handler=_Unlogged,
                fd=listener.fileno(),
            )
        self._hosts = f"{_LOOPBACK}:{port}", f"localhost:{port}"
        self.address = f"http://{_LOOPBACK}:{port}/?token={self._token}"

    def serve(self) -> None:
        """Answer until Ctrl-C, or until another thread calls `stop`."""
        self._server.serve_forever(poll_interval=0.05)

    def stop(self) -> None:
        self._server.shutdown()

    def _respond(self, request: Request) -> Response:
        try:
            self._admit(request)
            response = self._answer(request)
        except HTTPException as error:
            response = Response(error.description, error.code)
        except OloproofError as error:
            status = 400 if isinstance(error, DatasetError) else 500
            response = Response(self._sitting.sample.masker.text(str(error)), status)
        response.headers.update(_HEADERS)
        return response

    def _admit(self, request: Request) -> None:
        """Any web page that the person has open can send requests here, under any name for us."""
        host = request.headers.get("Host")
        own = f"http://{host}"
        if host not in self._hosts or request.headers.get("Origin", own) != own:
            raise Forbidden("This server answers only its own page.")
        token = request.args.get("token", "")
        if not secrets.compare_digest(token.encode(), self._token.encode()):
            raise Forbidden("Open the whole address that oloproof review printed last.")

    def _answer(self, request: Request) -> Response:
        sitting = self._sitting
        request.max_content_length = _LARGEST_REQUEST
        body = request.get_json() if request.method == "POST" else None
        with self._one_at_a_time:
            match request.method, request.path:
                case "GET", "/":
                    return Response(sitting.page(), mimetype="text/html")
                case "GET", "/question":
                    label_id = self._known(request.args.get("id"))
                    return _json(sitting.questions([label_id])[label_id])
                case "GET", "/ending":
                    return _json(sitting.ending())
                case "GET", "/progress":
                    pass
                case "POST", "/label":
                    sitting.save(self._typed(body))
                case "POST", "/more":
                    sitting.grow()
                case _:
                    raise NotFound
            return _json(sitting.state())

    def _known(self, label_id: object) -> str:
        if not isinstance(label_id, str) or label_id not in self._sitting.sample.drawn:
            raise NotFound("That conversation is not in this sample.")
        return label_id

    def _typed(self, body: object) -> Typed:
        match body:
            case {
                "id": label_id,
                "label": str() | None as label,
                "note": str() | None as note,
                "turn": int() | None as turn,
            } if turn is None or 0 < turn < _LARGEST_REQUEST:
                return Typed("the page", self._known(label_id), label, note, turn)
        raise BadRequest('A label has "id", "label", "note" and "turn".')


def _json(data: object) -> Response:
    return Response(compact_json(data), mimetype="application/json")
