"""One run's recording or reuse: whose tape each job gets, and whether a baseline has any."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import attrs

from oloproof.gate.pairing import Pairing
from oloproof.model.calls import Tape, Usage
from oloproof.model.case import Trial, TrialKey
from oloproof.model.entries import Entry
from oloproof.model.errors import SetupError, StoreError
from oloproof.model.run import Arm, Fault, Run
from oloproof.model.spec import EvaluatorSpec
from oloproof.providers.transport import heard_by
from oloproof.reuse.recorder import LEFT_UNREAD, Recorder, needs_a_live_call
from oloproof.reuse.transports import OUTSIDE, Listener

NO_APPLICATION = Tape().sealed().emptied("answers that came with the dataset")
"""The tape of a trial for which nothing was played."""
_NO_TRIAL = Tape(unusable="a trial that the baseline does not have")
_STRAY = "a call from a thread or task that does not know its conversation"
_HEARD = (
    "only calls from this process through httpx, httpx2 or requests are heard, and not those of a "
    "service, boto3, aiohttp or gRPC"
)


class Recorders:
    """Makes the recorders of one process's jobs. Calls are heard while `listener` is entered."""

    def __init__(self, add: Callable[[Entry], None], *, record: bool, offline: bool) -> None:
        self.listener = Listener(offline=offline, on_stray=self._hear_stray)
        self.keeps = record
        self.reuses = False
        self._add = add
        self._playing: set[Recorder] = set()
        self._ignore: Sequence[str] = ()
        self._baselines: dict[tuple[str, str], Arm] = {}

    def begin(self, ignore: Sequence[str], pairing: Pairing | None) -> None:
        """Learn what the match leaves out and, where replies are reused, the baseline."""
        self._ignore = ignore
        self.reuses = pairing is not None
        pairs = [(arm, old) for arm, old in pairing.candidates if old] if pairing else []
        # A system may have been renamed. But one that is new takes nothing of its neighbour's.
        claimed = {id(old) for arm, old in pairs if _is_namesake(arm, old)}
        for arm, old in pairs:
            if _is_namesake(arm, old) or id(old) not in claimed:
                self._baselines[arm.suite.name, arm.system] = old

    def for_conversation(self, key: TrialKey, *, reuses: bool, keeps: bool) -> Recorder:
        tape = self._applications_tape(key) if reuses else _NO_TRIAL
        return Recorder(
            tape, self._ignore, keeps=self.keeps and keeps, offline=self.listener.offline
        )

    @contextlib.contextmanager
    def playing(self, recorder: Recorder) -> Iterator[None]:
        self._playing.add(recorder)
        try:
            yield
        finally:
            recorder.is_over = True
            self._playing.discard(recorder)

    @contextlib.contextmanager
    def evaluating(
        self, key: TrialKey, spec: EvaluatorSpec, *, reuses: bool, keeps: bool
    ) -> Iterator[Recorder]:
        """Around one evaluator on one trial. Only a judge's replies are kept and reused."""
        recorder = Recorder(
            self._judges_tape(key, spec) if reuses and spec.is_judge else _NO_TRIAL,
            self._ignore,
            keeps=self.keeps and keeps and spec.is_judge,
            offline=self.listener.offline,
            is_conversation=False,
        )
        try:
            with heard_by(recorder):
                yield recorder
        finally:
            recorder.is_over = True
            if recorder.live_calls:
                self._add(Usage(stray_calls=recorder.live_calls))

    def _source(self, key: TrialKey) -> Trial | None:
        baseline = self._baselines.get(key[:2])
        return baseline.trials.get(key[2:]) if baseline else None

    def _applications_tape(self, key: TrialKey) -> Tape:
        """A stream that our own timeout cut off is left out, since it would not finish."""
        if (trial := self._source(key)) is None or trial.tape is None:
            return _NO_TRIAL
        if not trial.recording.timed_out:
            return trial.tape
        calls = tuple(call for call in trial.tape.calls if call.failure != LEFT_UNREAD)
        return attrs.evolve(trial.tape, calls=calls)

    def _judges_tape(self, key: TrialKey, spec: EvaluatorSpec) -> Tape:
        """The calls behind the baseline trial's verdicts, if this very judge gave them."""
        trial = self._source(key)
        before = self._baselines[key[:2]].suite.evaluators if trial else ()
        if trial is None or spec.fingerprint not in (old.fingerprint for old in before):
            return _NO_TRIAL
        tapes = (one.tape for one in trial.judgments if one.criterion == spec.criterion)
        return Tape(calls=tuple(call for tape in tapes if tape for call in tape.calls))

    def _hear_stray(self) -> None:
        offline = self.listener.offline
        # Our own threads make such calls only in set-ups and test bodies. Any other thread may
        # be working for any of the open conversations.
        thread = threading.current_thread()
        if thread is not threading.main_thread() and thread.name != "oloproof-conversation":
            for recorder in self._playing.copy():
                recorder.doubt(_STRAY, needs_a_live_call(_STRAY) if offline else None)
        # The application may catch the error, so the run keeps it as a failure of its own.
        self._add(Fault(OUTSIDE) if offline else Usage(stray_calls=1))


def _is_namesake(arm: Arm, baseline: Arm) -> bool:
    """A stored baseline's system is named after its run, as in `run_1:default`."""
    return baseline.system.partition(":")[2] == arm.system


def unheard(system: str) -> SetupError:
    """The refusal of a system whose model calls cannot be seen."""
    return SetupError(
        f'system "{system}" makes no model call that can be recorded or reused: {_HEARD}; play '
        "the application in this process, or run this suite without record, reuse and offline"
    )


def check_heard(run: Run) -> None:
    """Refuse a recording in which some system answered, and never called a model."""
    for arm in run.arms():
        trials = [trial for trial in arm.trials.values() if trial.tape != NO_APPLICATION]
        answered = any(trial.recording.error is None for trial in trials)
        if answered and not any(trial.tape and trial.tape.saw_application for trial in trials):
            raise unheard(arm.system)


def check_recording(baseline: Run) -> None:
    """Refuse a baseline whose replies cannot be reused, before anything is played."""
    again = "make it with --oloproof-record (record=True)"
    if not baseline.info.has_tapes:
        raise SetupError(f"baseline {baseline.id} has no recording of its model calls; {again}")
    for trial in baseline.trials:
        # A trial whose worker crashed has no tape, and nothing to lose.
        is_lost = trial.tape is None and trial.recording.error is None
        tapes = [trial.tape, *(judgment.tape for judgment in trial.judgments)]
        if is_lost or not all(tape.is_intact for tape in tapes if tape):
            raise StoreError(
                f'the recording of baseline {baseline.id} is damaged at case "{trial.case_id}"; '
                f"export it again, or {again}"
            )
    check_heard(baseline)
