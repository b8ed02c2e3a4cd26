"""One person's sitting at `oloproof review`, and the server that shows it to them."""

from __future__ import annotations

import contextlib
import secrets
import shlex
import socket
import sys
import threading
from collections.abc import Sequence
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
from oloproof.labelling.validating import known_evaluators
from oloproof.model.codec import compact_json, digest
from oloproof.model.errors import DatasetError, OloproofError, SetupError
from oloproof.model.result import Decision, State
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Validation
from oloproof.model.words import some
from oloproof.reports.html import review_html
from oloproof.reports.html.cases import question_data, task_data
from oloproof.reports.wording import judge_id
from oloproof.store.labels import LabelStore
from oloproof.store.project import Project, StoredRun

# One person's sitting at `oloproof review`: what they are shown and say, and when to stop.

Data = dict[str, Any]

FIRST_SAMPLE = 60
_LABELS_HELP = (AUDIT_NEEDED, JUDGE_MATTERS, "interval_overlaps_threshold")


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
    newest = samples.choose_judge(known_evaluators(GivenLabels(project)), judge.criterion, "")[0]
    name = judge.criterion if newest == judge else judge_id(judge)
    command = shlex.join(["oloproof", "evaluators", "validate", name, "--by", by])
    return [("Measure the judge against the labels", command)]


class Sitting:
    """Nothing that this gives out has a verdict, a system's name or another person's label."""

    def __init__(
        self,
        project: Project,
        found: StoredRun,
        judge: EvaluatorSpec,
        *,
        reference: str,
        by: str,
        size: int | None,
        seed: int,
        policy: Policy | None = None,
    ) -> None:
        self.project = project
        self.judge = judge
        self.by = samples.person(by)
        self._reference = reference
        """What the person typed to name the run or the log."""
        self._found = found
        self._seed = seed
        self._policy = policy
        given = GivenLabels(project)
        if size is None:
            size = self._audit().size if given.audits(judge) else FIRST_SAMPLE
        self._size = size
        committed = set(given.of(judge)) - set(given.in_store(judge))
        self._committed = {x.item: x.people for x in committed if x.by == self.by}
        self.sample = self._draw(size)
        self.sample.record(())

    def _draw(self, size: int) -> Sample:
        return samples.draw(self.project, self._found, self.judge, size, self._seed)

    def _audit(self) -> Progress:
        if not self.judge.is_judge:
            message = "You can stop here. If the last few still surprised you, label some more."
            return Progress(size=self._size, settled=True, message=message)
        return progress(self.project, self._found, self.judge, self._seed, self._policy)

    def _next_size(self, audit: Progress) -> int:
        return audit.size if audit.size > self._size else 2 * self._size

    def resume(self) -> None:
        """Go on with the larger sample that an earlier sitting had begun."""
        while len(self.labels()) == self._size:
            size = self._next_size(self._audit())
            larger = self._draw(size)
            if len(self._labels_on(larger)) == self._size:
                return
            self.sample = larger
            self._size = size
            self.sample.record(())

    def labels(self) -> dict[str, Data]:
        """This person's labels on the sample, by question, whichever tab or process took them."""
        return self._labels_on(self.sample)

    def _labels_on(self, sample: Sample) -> dict[str, Data]:
        said: dict[str, Data] = {item: {"label": x} for item, x in self._committed.items()}
        with LabelStore(self.project.store) as store:
            for label in store.listed():
                if label.by == self.by and self.judge.matches(label.judge.fingerprint):
                    note = sample.masker.text(label.note)
                    said[label.item] = {
                        "label": label.answer,
                        "note": note,
                        "turn": label.note_turn,
                    }
        labels = {}
        for label_id, verdict in sample.drawn.items():
            if found := said.get(verdict.item):
                labels[label_id] = found | {"label": self._as_shown(found["label"], verdict.item)}
        return labels

    def _as_shown(self, answer: str, item: str) -> str:
        """A pair's answer is stored as the side that won, which the page must not know."""
        if self.judge.scope != "pair":
            return answer
        return {side: letter for letter, side in sides_of(item).items()}.get(answer, answer)

    def state(self) -> Data:
        return {"ids": list(self.sample.drawn), "labels": self.labels()}

    def question(self, label_id: str) -> Data:
        """It is recorded too, so that its label can be imported if the server stops."""
        self.sample.record([label_id])
        return self._question(label_id)

    def _question(self, label_id: str) -> Data:
        transcript = self.sample.shown(label_id)
        recordings = [transcript.recording]
        if transcript.baseline is not None:
            sides = {"candidate": transcript.recording, "baseline": transcript.baseline}
            order = sides_of(self.sample.drawn[label_id].item).values()
            recordings = [sides[side] for side in order]
        return question_data(transcript.case, recordings, transcript.turn)

    def page(self, *, to_send: bool = False) -> str:
        """The page that a server backs, or else one that holds every conversation itself."""
        text = self.sample.masker.text
        task = task_data(
            self.judge,
            rubric=text(self.judge.rubric),
            context=text(self.judge.context),
        )
        data = {"by": self.by, **task, **self.state()}
        if self.judge.scope == "case":
            data["drawn_from"] = sum(len(arm.trials) for arm in self._found.arms)
        if to_send:
            self.sample.record(self.sample.drawn)
            data["questions"] = {one: self._question(one) for one in self.sample.drawn}
        return review_html(data)

    def save(self, typed: Typed) -> None:
        """A label of None takes this person's label back."""
        if typed.label is None:
            with LabelStore(self.project.store) as store:
                store.withdraw(typed.label_id, self.by)
            return
        self.sample.record([typed.label_id])
        samples.store_labels(self.project, [typed], self.by, replace=True)

    def next_commands(self) -> list[tuple[str, str]]:
        return next_commands(self.project, self.judge, self.by, self._reference)

    def ending(self) -> Data:
        """Whether to stop, how many `more` could be labelled, and what comes next."""
        audit = self._audit()
        more = len(self._draw(self._next_size(audit)).drawn) - len(self.sample.drawn)
        return {
            "settled": audit.settled,
            "advice": self.sample.masker.text(audit.message) if more or self.judge.is_judge else "",
            "more": more,
            "commands": self.next_commands(),
        }

    def grow(self) -> None:
        """Extend a sample that is fully labelled, so a second tab cannot do it again."""
        if len(self.labels()) == self._size:
            self._size = self._next_size(self._audit())
            self.sample = self._draw(self._size)
            self.sample.record(())


@attrs.frozen(kw_only=True)
class Progress:
    """Where an audit stands."""

    size: int
    """The sample to label up to: the first, or else the next at which the audit is decided."""
    settled: bool
    """Whether to stop, since the rules are decided or no more labels on this run could help."""
    message: str


def progress(
    project: Project,
    found: StoredRun,
    judge: EvaluatorSpec,
    seed: int = 0,
    policy: Policy | None = None,
) -> Progress:
    """How the labels given so far leave a policy's `min` and `max` rules on a judge.

    With no such rule there is nothing to settle, and a sample that is finished is enough.
    """
    if not can_audit(judge):
        message = "The next step is to validate the judge with these labels."
        return Progress(size=FIRST_SAMPLE, settled=True, message=message)
    known = [*GivenLabels(project).for_the_gate([judge]), *found.run.validations]
    audits = {
        (arm.suite.name, arm.system): find_audit(
            found.run.id, arm, judge, judge.deciding[0], known, n_needed=1
        )
        for arm in found.arms
        if any(judge.matches(spec.fingerprint) for spec in arm.suite.evaluators)
    }

    def sample(draws: dict[tuple[str, str], int]) -> int:
        return sample_reaching(found.arms, judge, seed, draws)

    now = sample({key: len(x.values) + len(x.unreached) for key, x in audits.items()})
    if not any(audit.ahead or audit.has_grown for audit in audits.values()):
        everything = sample(dict.fromkeys(audits, sys.maxsize))
        if now < everything:
            message = f"An audit needs {FEWEST_LABELS} labels or more."
            return Progress(size=min(FIRST_SAMPLE, everything), settled=False, message=message)
    decisions = _decisions(found, judge, policy, known) if policy else []
    undecided = [x for x in decisions if x.state is State.INSUFFICIENT_EVIDENCE]
    waiting = {(x.measured.suite, x.system) for x in undecided if x.reasons[0] in _LABELS_HELP}
    if not decisions:
        waiting = {key for key, audit in audits.items() if audit.unreached or audit.beyond}
    looks = {key: x.ahead[0].draws for key, x in audits.items() if key in waiting and x.ahead}
    if size := sample(looks):
        message = f"It is not settled yet. Label on to {size:,}, where it is next decided."
        return Progress(size=size, settled=False, message=message)
    return Progress(size=now, settled=True, message=_why_to_stop(decisions, undecided))


def _decisions(
    found: StoredRun, judge: EvaluatorSpec, policy: Policy, known: Sequence[Validation]
) -> list[Decision]:
    """The decisions that an audit of this judge bears on."""
    rules = tuple(
        rule
        for rule in policy.rules
        if rule.kind in ("min", "max")
        and any(
            x.name in judge.metrics for arm in found.arms for x in policy.named(rule, arm.suite)
        )
    )
    if not rules:
        return []
    info = found.run.info
    pairing = within_run(found.arms, None if found.system else info.baseline)
    # `report_only` may name a check of a baseline, which is not here.
    result = conclude(info, pairing, attrs.evolve(policy, rules=rules, report_only={}), known)
    return [x for x in result.decisions if x.metric in judge.metrics]


def _why_to_stop(decisions: Sequence[Decision], undecided: Sequence[Decision]) -> str:
    if not decisions:
        return "This sample is finished. If a rule needs more labels, the gate will say how many."
    if undecided:
        names = some(dict.fromkeys(decision.rule_id for decision in undecided))
        return f"You can stop: more labels on this run cannot settle {names}. The gate says why."
    states = dict.fromkeys(f"{decision.rule_id} is {decision.state}" for decision in decisions)
    return f"You can stop, as it is settled: {some(states)}."


# The review page's server, which only this machine can reach, and only with the token.

_LOOPBACK = "127.0.0.1"
_PORTS = range(20_000, 30_000)
_LARGEST_REQUEST = 1_000_000  # bytes
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _Unlogged(WSGIRequestHandler):
    def log(self, *_: Any) -> None:
        """Each request has the token in it, and is of no interest to the person labelling."""


def _listen(sitting: Sitting, port: int | None) -> socket.socket:
    """Unless a port is named, a person gets the same one each time in a project, if it is free.

    A browser keeps unsaved labels by port, so only then can it save them after a restart.
    """
    if port is None:
        number = int(digest([str(sitting.project.store), sitting.by]), 16)
        with contextlib.suppress(OSError):
            return socket.create_server((_LOOPBACK, _PORTS[number % len(_PORTS)]))
    try:
        return socket.create_server((_LOOPBACK, port or 0))
    except OSError as error:
        raise SetupError(f"--port {port}: {error.strerror}; name another, or none") from None


class ReviewServer:
    """Listens from the moment it is made."""

    def __init__(self, sitting: Sitting, port: int | None = None) -> None:
        self._sitting = sitting
        self._token = secrets.token_urlsafe(24)
        self._one_at_a_time = threading.Lock()
        # Werkzeug would exit the process if it could not bind a socket of its own.
        with _listen(sitting, port) as listener:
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
                    page = sitting.page().encode(errors="backslashreplace")
                    return Response(page, mimetype="text/html")
                case "GET", "/question":
                    return _json(sitting.question(self._known(request.args.get("id"))))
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
