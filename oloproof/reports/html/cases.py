"""The data that the pages' scripts draw.

First comes a conversation, as both pages show it. Then come the review page's questions, and last
the report's list of cases. A "play" there is a trial, the baseline's trial or a replay.
"""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import urlencode

import attrs

from oloproof.model.case import Case, Judgment, Recording, Subject, Trial, TrialKey
from oloproof.model.conversation import ToolCall, Turn, as_text, user_side
from oloproof.model.result import Comparison, Decision, Result, State
from oloproof.model.run import Arm
from oloproof.model.spec import PAIR, EvaluatorSpec
from oloproof.reports import causes, wording

Data = dict[str, Any]

_LONG_TEXT = 200
_MOST_STEPS = 10
"""Of a scale on which each whole number gets a key."""

_ENDINGS = {
    "user_ended": "the user had no more to say",
    "max_turns": "at the limit of turns",
    "nothing_to_approve": "the script answers an approval that the assistant did not ask for",
}

_TAGS = {
    "broke": ("Broke", "fail"),
    "worse": ("Got worse", "fail"),
    "failing": ("Failing", "fail"),
    "beyond": ("Beyond a limit", "fail"),
    "lost": ("Baseline preferred", "fail"),
    "missing": ("Missing", "open"),
    "flaky": ("Flaky", "open"),
    "better": ("Got better", "pass"),
    "scored": ("Scored", "plain"),
    "passing": ("Passing", "pass"),
    "edited": ("Not compared", "quiet"),
    "unreached": ("Not reached", "quiet"),
}
"""Each tag's label and tone, in the order of the list."""
_RANKS = {tag: rank for rank, tag in enumerate(_TAGS)}


def _filled(**fields: Any) -> Data:
    """Empty fields are left out, as they would be much of a large report."""
    return {name: value for name, value in fields.items() if value or type(value) is int}


def _chat(case: Case, recording: Recording) -> Data:
    """What was asked and answered, with nothing that would tell how good it is."""
    conversation = recording.conversation
    # An `@system` may answer a script without recording a conversation. Its input is then data.
    is_chat = conversation is not None or (case.script is not None and recording.output is None)
    turns = [_turn(turn) for turn in conversation.turns] if conversation else []
    ended = conversation and (conversation.ended or (conversation.truncated and "cut short"))
    return _filled(
        input=None if is_chat or case.input is None else as_text(case.input),
        about=is_chat and _labelled(wording.other_input(case, conversation)),
        history=conversation and [_earlier(message) for message in conversation.history],
        turns=is_chat and turns + _unanswered(case, recording),
        ended=_ENDINGS.get(ended, ended) if ended else None,
        output=None if recording.output is None else as_text(recording.output),
        error=recording.error,
        traceback=recording.traceback,
        state=wording.end_state(recording),
    )


def _labelled(values: Data) -> list[list[str]]:
    return [["system prompt" if key == "system" else key, as_text(x)] for key, x in values.items()]


def _earlier(message: Data) -> Data:
    content = message.get("content")
    return _filled(
        role=str(message.get("role")),
        text=as_text(content) if content else None,
        steps=[_tool_call(ToolCall.from_data(call)) for call in message.get("tool_calls") or ()],
    )


def _turn(turn: Turn) -> Data:
    """Its steps are what the assistant retrieved, called and said, as it happened."""
    steps = [
        ["retrieved", as_text(found["doc_id"]), as_text(found.get("text") or "")]
        for found in (turn.retrieval["candidates"] if turn.retrieval else ())
    ]
    steps += [["said", part] if isinstance(part, str) else _tool_call(part) for part in turn.parts]
    if turn.structured is not None:
        steps.append(["said", as_text(turn.structured), "data"])
    return _filled(
        asked=turn.asked,
        approval=turn.approval is not None,
        simulated=turn.asked_by != "script",
        steps=steps,
        remarks=list(wording.turn_remarks(turn)),
    )


def _tool_call(call: ToolCall) -> list[Any]:
    """`tool`, its name, its arguments, its result or error where that is known, and its status."""
    outcomes = list(wording.call_outcomes(call))
    outcome = "\n".join(outcomes) if outcomes else None
    return ["tool", call.name, as_text(call.arguments), outcome, wording.call_status(call)]


def _unanswered(case: Case, recording: Recording) -> list[Data]:
    """The rest of a script, each message with what became of it."""
    conversation = recording.conversation
    if conversation is not None and not conversation.truncated:
        return []
    played = conversation.turns if conversation else ()
    if any(turn.asked_by != "script" for turn in played):
        return []  # A simulated user had taken over from the script.
    if wording.was_recorded(recording):
        fate = "no reply"  # A log has only messages that were sent.
    elif conversation is None and recording.error is not None:
        fate = "unknown"  # An `@system` sends the messages itself, and may have sent them all.
    else:
        fate = "unsent"
    messages = [as_text(user_side(entry)["asked"]) for entry in case.script or ()]
    rest = [{"asked": message, "fate": fate} for message in messages[len(played) :]]
    if rest and conversation is not None and conversation.cut_off:
        rest[0]["fate"] = "cut off"
    elif rest and recording.error is not None:
        rest[0]["fate"] = "error"
    return rest


def task_data(judge: EvaluatorSpec, *, rubric: str, context: str) -> Data:
    """What the person is asked of every conversation. Mask the rubric and the context first."""
    return _filled(
        criterion=judge.criterion,
        scope=judge.scope,
        rubric=rubric,
        context=context,
        choices=list(_choices(judge)),
        range=None if judge.scope == PAIR else judge.score_range,
    )


def _choices(judge: EvaluatorSpec) -> Iterator[Data]:
    """Each answer, with its text, its colour and the key that gives it."""
    if judge.scope == PAIR:
        for label, text in ("A", "A is better"), ("tie", "Tie"), ("B", "B is better"):
            yield {"label": label, "text": text, "tone": "plain", "key": label[0].lower()}
    elif judge.score_range:
        low, high = judge.score_range
        is_whole = low % 1 == high % 1 == 0 and 1 < high - low <= _MOST_STEPS
        steps = int(high - low) if is_whole else 4
        for step in range(steps + 1):
            score = f"{low + (high - low) * step / steps:.12g}"
            key = score if is_whole and 0 <= low < high <= 10 else str(step + 1)
            if key == "10" and low > 0:
                key = "0"
            yield {"label": score, "text": score, "tone": "plain", "key": key * (len(key) == 1)}
    else:
        labels = judge.labels or ("pass", "fail")
        passing = judge.passing if judge.labels else ("pass",)
        by_letter = {*labels} in ({"pass", "fail"}, {"good", "bad"})
        for number, label in enumerate(labels, 1):
            tone = "pass" if label in passing else "fail"
            yield {
                "label": label,
                "text": label.replace("_", " "),
                "tone": tone if passing else "plain",
                "key": label[0] if by_letter else str(number) * (number < 10),
            }


def question_data(case: Case, recordings: Sequence[Recording], turn: int | None) -> Data:
    """One conversation, or the two of a pair, as far as the `turn` in question. Mask them first.

    The row's metadata is left out, since it may hold a reward or someone's rating. So are the
    instructions of a pair where they differ, since they would tell which system is which.
    """
    instructions = {_instructions(case, recording) for recording in recordings}
    conversation = recordings[0].conversation
    last = conversation.turns[turn - 1] if conversation and turn else None
    reference = Subject(input=case.input, expected=case.expected, turn=last).reference
    plays = [_chat(case, recording) for recording in recordings]
    if turn is not None:
        plays = [
            _filled(about=one.get("about"), history=one.get("history"), turns=one["turns"][:turn])
            for one in plays
        ]
    return _filled(
        case=case.id,
        turn=turn,
        plays=plays,
        instructions=instructions.pop() if len(instructions) == 1 else None,
        expected=None if reference is None else as_text(reference),
    )


def _instructions(case: Case, recording: Recording) -> str | None:
    own = recording.conversation.instructions if recording.conversation else None
    given = own or case.metadata.get("system")
    return given if isinstance(given, str) else None


class CaseList:
    """The list's `data`, and the ways into it for the page's links.

    A link may name a set of trials: `rule-1` for those that count against the first decision, or
    `cause-1` for those of the largest cause. scripts/report.js reads the addresses.
    """

    def __init__(self, result: Result) -> None:
        candidates = [_Candidate(result, arm) for arm in result.arms if not arm.is_baseline]
        self._numbers = {(x.arm.suite.name, x.arm.system): n for n, x in enumerate(candidates)}
        self._against: dict[int, tuple[str, int]] = {}
        titles = {}
        links: dict[TrialKey, list[str]] = collections.defaultdict(list)
        for rule in (rule for candidate in candidates for rule in candidate.rules):
            if rule.decision.state is not State.PASS:
                keys = set(rule.counting_against()) - result.not_reached
                titles[rule.name] = f"Counts against {wording.rule_name(rule.decision, result)}"
                self._against[id(rule.decision)] = rule.name, len({key[2] for key in keys})
                for key in keys:
                    links[key].append(rule.name)
        for number, cause in enumerate(causes.causes(result.failure_groups), 1):
            titles[f"cause-{number}"] = f"One cause: {causes.title(cause)}"
            for key in cause.trials:
                links[key].append(f"cause-{number}")

        ranked = [
            (rank, _filled(arm=number) | case)
            for number, candidate in enumerate(candidates)
            for rank, case in candidate.cases(links)
        ]
        cases = [case for _, case in sorted(ranked, key=lambda pair: pair[0])]
        # These filters are offered even if nothing matches, since "none" is an answer.
        offered = {"failing", "missing", *(("worse", "better") if result.comparisons else ())}
        offered.update(tag for case in cases for tag in case["tags"])
        self.filter_names = " ".join(_TAGS[tag][0] for tag in offered)
        self.data: Data = {
            "arms": [candidate.facts() for candidate in candidates],
            "tags": _TAGS,
            "filters": [tag for tag in _TAGS if tag in offered],
            "links": titles,
            "shared": _take_shared(play for case in cases for play in case["plays"]),
            "cases": cases,
        }

    def against(self, decision: Decision) -> tuple[str, int]:
        """The name of the set that counts against a rule, and how many cases it has."""
        return self._against.get(id(decision), ("", 0))

    def metadata(self, key: str, value: str) -> str:
        return "#" + urlencode({"q": f'meta:"{key}={value}"'}, errors="replace")

    def case(self, suite: str, system: str, case_id: str, repeat: int | None = None) -> str | None:
        """None for a baseline, whose trials are shown with its candidate's."""
        if (number := self._numbers.get((suite, system))) is None:
            return None
        trial = None if repeat is None else f"t{repeat}"
        fields = _filled(case=case_id, arm=number or None, trial=trial)
        return "#" + urlencode(fields, errors="replace")


def _take_shared(plays: Iterable[Data]) -> list[Any]:
    """Each value once, with its number left in the plays. scripts/report.js puts the values back.

    A page opens in proportion to its size. A system prompt is the same in every conversation, and
    most lists of verdicts are alike.
    """
    found: dict[str, tuple[int, Any]] = {}

    def number(value: Any) -> int:
        return found.setdefault(repr(value), (len(found), value))[0]

    for play in plays:
        for name in "about", "history", "turns":
            if name in play:
                play[name] = [number(item) for item in play[name]]
        for name in "verdicts", "metadata":
            if name in play:
                play[name] = number(play[name])
    return [value for _, value in found.values()]


class _Rule:
    """A decision, as it bears on each trial of its system."""

    def __init__(self, name: str, decision: Decision, arm: Arm, pair: Comparison | None) -> None:
        self.name = name
        self.decision = decision
        self._arm = arm
        self._pair = pair
        measured = decision.measured
        self._slice = None if measured.case_ids is None else set(measured.case_ids)
        metric = decision.metric.removesuffix(f".pass^{measured.power}")
        # A pairwise judge is not among these, and its verdicts are in no trial.
        self._spec = next((spec for spec in arm.suite.evaluators if metric in spec.metrics), None)

    def _covers(self, case: Case) -> bool:
        return self._slice is None or case.id in self._slice

    def _value(self, judgment: Judgment) -> float | None:
        if self._spec is None or judgment.criterion != self._spec.criterion:
            return None
        return self._spec.value(judgment, self._spec.metrics.get(self.decision.metric))

    def is_beyond(self, case: Case, judgment: Judgment) -> bool:
        """Whether a value is on the wrong side of a `min` or a `max`, as a score of 1 may be."""
        if self.decision.measured.baseline or not self._covers(case):
            return False
        least, most = self.decision.limits
        if (value := self._value(judgment)) is None:
            return False
        return (least is not None and value < least) or (most is not None and value > most)

    def counting_against(self) -> Iterator[TrialKey]:
        """The planned trials that hold the rule back: by their values, or by having none."""
        moved = self._moved()
        lost = {
            preference.key
            for preference in self._arm.preferences
            if preference.judgment.criterion == self.decision.metric
            and wording.preference_outcome(preference.judgment)[0] in ("fail", "missing")
        }
        for case, trial in self._arm:
            key = self._arm.key_of(case)
            if self._covers(case) and (case.id in moved or key in lost or self._fails(case, trial)):
                yield key

    def _moved(self) -> set[str]:
        """The cases that got worse; for a rule with a limit on each side, those that changed."""
        decision, pair, spec = self.decision, self._pair, self._spec
        if (found := decision.regressions) is not None:
            is_broad = "more_failures_than_baseline" in decision.reasons
            return {*found.broke, *found.unknown, *(found.flaky if is_broad else ())}
        if pair is None or spec is None or not decision.measured.baseline:
            return set()
        sides = [pair.worse] if None in decision.limits else [pair.worse, pair.better]
        return {case for side in sides for case, names in side.items() if spec.criterion in names}

    def _fails(self, case: Case, trial: Trial | None) -> bool:
        if self._spec is None or self.decision.regressions is not None:
            return False
        own = [j for j in trial.judgments if j.criterion == self._spec.criterion] if trial else []
        if not own or any(judgment.error is not None for judgment in own):
            return True
        if self.decision.limits == (None, None):  # The rule counts failures.
            return any(self._value(judgment) == 0 for judgment in own)
        return any(self.is_beyond(case, judgment) for judgment in own)


@attrs.frozen
class _Play:
    data: Data
    merit: tuple[int, int, float]
    """The least is the worst: by its tag, then by its failed verdicts, and then by its scores."""


class _Candidate:
    """One system on one suite, with its baseline where it has one."""

    def __init__(self, result: Result, arm: Arm) -> None:
        self.arm = arm
        self._not_reached = result.not_reached
        self._pair = pair = next(iter(wording.of_arm(result.comparisons, arm)), None)
        name = pair and (pair.baseline_suite, pair.baseline)
        self._baseline = next((x for x in result.arms if (x.suite.name, x.system) == name), None)
        self.rules = [
            _Rule(f"rule-{number}", decision, arm, pair)
            for number, decision in enumerate(result.decisions, 1)
            if wording.of_arm([decision.measured], arm)
        ]
        self._preferences = collections.defaultdict(list)
        for preference in arm.preferences:
            self._preferences[preference.key].append(preference.judgment)

        self._scales = {x.criterion: x.score_range for x in arm.suite.evaluators if x.score_range}
        """Each score's worst and best value. Low is good under a rule that has only a `max`."""
        decisions = [rule.decision for rule in self.rules]
        for decision in decisions:
            least, most = decision.limits
            if least is None and most is not None and decision.metric in self._scales:
                scale = self._scales[decision.metric]
                self._scales[decision.metric] = max(scale), min(scale)

        regressions = [decision.regressions for decision in decisions if decision.regressions]
        flaky = [found.flaky for found in regressions]
        flaky += [found.flaky for found in wording.of_arm(result.stability, arm)]
        self._tagged: dict[str, set[str]] = {
            "broke": {case_id for found in regressions for case_id in found.broke},
            "flaky": set().union(*flaky),
            "edited": set(pair.changed_cases if pair else ()),
        }
        self._moves = {"worse": pair.worse, "better": pair.better} if pair else {}

    def facts(self) -> Data:
        judges = {spec.criterion for spec in self.arm.suite.pairwise} | self.arm.suite.judges
        baseline = None
        if self._baseline is not None:
            judges |= self._baseline.suite.judges
            # A stored baseline's `system` starts with its run's id, which its trials do without.
            name = next((trial.system for trial in self._baseline.trials.values()), "baseline")
            baseline = "baseline" if name in ("baseline", "default") else f"baseline ({name})"
        return _filled(
            name=wording.arm_name(self.arm),
            system=self.arm.system if self.arm.system != "default" else "",
            baseline=baseline,
            judges=sorted(judges),
        )

    def cases(self, links: dict[TrialKey, list[str]]) -> Iterator[tuple[Any, Data]]:
        """Each case, after its place in the list: by its worst tag, its passes and its scores."""
        rows = {case.id: case for case in reversed(self.arm.suite.cases)}
        trials = collections.defaultdict(list)
        others = collections.defaultdict(list)
        for case, trial in self.arm:
            play = self._play(case, trial)
            play.data.update(_filled(links=links.get(self.arm.key_of(case))))
            trials[case.id].append(play)
        for case, trial in self._baseline or ():
            others[case.id].append(self._play(case, trial, "baseline"))
            if case.id not in trials:  # The candidate has lost a case that the baseline has.
                trials[case.id].append(self._play(case, None))
        for replay in self.arm.replays:
            case = rows[replay.trial.case_id]
            others[case.id].append(self._play(case, replay.trial, "replay"))

        for case_id, own in trials.items():
            own.sort(key=lambda play: play.data.get("repeat", 0))
            plays = own + others[case_id]
            moves = {way: ids[case_id] for way, ids in self._moves.items() if case_id in ids}
            tags = {tag for tag, ids in self._tagged.items() if case_id in ids}
            tags |= {*moves, *_tags_of(own)}
            n_passing = sum(play.data["tags"] == ["passing"] for play in own)
            rank = min(map(_RANKS.__getitem__, tags))
            data = _filled(
                id=case_id,
                tags=sorted(tags, key=_RANKS.__getitem__),
                change="; ".join(f"{way} on {', '.join(names)}" for way, names in moves.items()),
                worse=moves.get("worse"),
                plays=[play.data for play in plays],
                pair=_opening_pair(plays, is_flaky="flaky" in tags),
            )
            yield (rank, n_passing / len(own), min(play.merit[2] for play in own)), data

    def _play(self, case: Case, trial: Trial | None, kind: str = "") -> _Play:
        """`kind` is `baseline`, `replay`, or empty for a trial. All are held to the same limits."""
        key = self.arm.key_of(case)
        recording = trial.recording if trial else Recording()
        judgments = trial.judgments if trial else ()
        beyond = [self._missed_limit(case, judgment) for judgment in judgments]
        verdicts = list(map(_verdict, judgments, beyond))
        preferences = [] if kind else [_preference(one) for one in self._preferences.get(key, ())]
        unevaluated = self.arm.suite.unevaluated(trial) if trial and not kind else []
        troubles = {
            "failing": trial is not None and trial.failed,
            "beyond": any(beyond),
            "lost": any(outcome == "fail" for _, _, outcome, _, _ in preferences),
            "missing": trial is None or trial.missing or unevaluated,
        }
        tags = [tag for tag, holds in troubles.items() if holds]
        notes = [
            wording.trouble(trial) if trial else "did not run",
            next(filter(None, beyond), ""),
            f"not evaluated on {', '.join(unevaluated)}" if unevaluated else "",
        ]
        if key in self._not_reached and trial is None:
            tags, notes = ["unreached"], ["not played, since the gate was already settled"]
        elif key in self._not_reached and not kind:
            notes.append("not counted, since the gate was already settled")
        if not tags:
            # Where its checks passed, "Passing" would hide that its score fell.
            worse = self._pair.worse.get(case.id, ()) if self._pair and not kind else ()
            has_fallen = any(criterion in self._scales for criterion in worse)
            tags = ["passing" if any(j.passed for j in judgments) and not has_fallen else "scored"]

        data = _with_row(_chat(case, recording), case, recording) | _filled(
            kind=kind,
            repeat=case.repeat or None,
            verdicts=verdicts,
            preferences=preferences,
            tags=tags,
            trouble="; ".join(filter(None, notes)),
        )
        n_failed = sum(outcome == "fail" for _, _, outcome, _, _ in verdicts)
        return _Play(data, (_RANKS[tags[0]], -n_failed, self._score(judgments)))

    def _missed_limit(self, case: Case, judgment: Judgment) -> str:
        """How a value that is no failure by itself misses a rule. Empty if it does not."""
        for rule in self.rules if judgment.passed is not False else ():
            if rule.is_beyond(case, judgment):
                wanted = rule.decision.requirement
                return f"{judgment.criterion} is {judgment.word}, wanted {wanted}"
        return ""

    def _score(self, judgments: Iterable[Judgment]) -> float:
        """The mean of the scores, each scaled to be 0 at its worst and 1 at its best."""
        shares = []
        for judgment in judgments:
            if judgment.score is not None and judgment.criterion in self._scales:
                worst, best = self._scales[judgment.criterion]
                shares.append((judgment.score - worst) / (best - worst))
        return statistics.fmean(shares) if shares else 0


def _with_row(chat: Data, case: Case, recording: Recording) -> Data:
    """The conversation, with what a labeller is not shown in it."""
    # A log's system prompt is among its metadata, and would bury the rest.
    long = {k: v for k, v in case.metadata.items() if isinstance(v, str) and len(v) > _LONG_TEXT}
    metadata = {key: value for key, value in case.metadata.items() if key not in long}
    parts = {
        "instructions": None if "system" in case.metadata else _instructions(case, recording),
        "expected": case.expected,
        "metadata": metadata or None,
    }
    known = {name: value for name, value in parts.items() if value is not None}
    about = [*chat.get("about", ()), *_labelled(known), *_labelled(long)]
    return chat | _filled(about=about, metadata=metadata)


def _verdict(judgment: Judgment, missed_limit: str) -> list[Any]:
    """Criterion, turn (0 for the whole case), outcome, word and reason."""
    outcome = "fail" if missed_limit else {True: "pass", False: "fail", None: ""}[judgment.passed]
    if judgment.error is not None:
        outcome = "missing"
    turn = judgment.turn or 0
    return [judgment.criterion, turn, outcome, judgment.word, wording.reason(judgment)]


def _preference(judgment: Judgment) -> list[Any]:
    """A pairwise judge's verdict, in the shape of one on the whole case."""
    return [judgment.criterion, 0, *wording.preference_outcome(judgment), wording.reason(judgment)]


def _tags_of(trials: list[_Play]) -> set[str]:
    """What a case's own trials say of it. Any trouble takes the place of `passing` and `scored`."""
    tags = {tag for trial in trials for tag in trial.data["tags"]}
    if {"failing", "passing"} <= tags:
        tags.add("flaky")
    if len(tags) > 1:
        tags.discard("unreached")
    return tags - {"passing", "scored"} or tags


def _opening_pair(plays: list[_Play], *, is_flaky: bool) -> list[int]:
    """The plays to show first: the worst trial, after the best one to compare it with.

    That is the baseline's, except where the case is flaky: then it is one of its own.
    """

    def merit(index: int) -> tuple[int, int, float]:
        return plays[index].merit

    kinds = [play.data.get("kind") for play in plays]
    worst = min((index for index, kind in enumerate(kinds) if kind is None), key=merit)
    baseline = [index for index, kind in enumerate(kinds) if kind == "baseline"]
    better = [
        index
        for index, play in enumerate(plays)
        if index not in baseline
        and not {"missing", "unreached"}.intersection(play.data["tags"])
        and play.merit > merit(worst)
    ]
    choice = better if better and (is_flaky or not baseline) else baseline
    return [max(choice, key=merit), worst] if choice else [worst]
