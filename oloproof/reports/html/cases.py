"""The data that the pages' scripts draw: conversations, and the report's list of cases."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import urlencode

import attrs

from oloproof.model.case import Case, Judgment, Recording, Subject, Trial, TrialKey
from oloproof.model.conversation import Conversation, ToolCall, Turn, as_text, user_side
from oloproof.model.result import Comparison, Decision, Result, State
from oloproof.model.run import Arm, Preference
from oloproof.model.spec import PAIR, EvaluatorSpec
from oloproof.reports import causes, wording

# The data that the pages' scripts draw: a conversation, and what a labeller is asked about it.

Data = dict[str, Any]

_LONG_TEXT = 200
_MOST_STEPS = 10
"""Of a scale on which each whole number gets a key."""


def filled(**fields: Any) -> Data:
    """Empty fields are left out, as they would be much of a large report."""
    return {name: value for name, value in fields.items() if value or type(value) is int}


def conversation_data(case: Case, recording: Recording, verdicts: Iterable[list[Any]] = ()) -> Data:
    """What was asked and answered, as JSON data. Mask the case and the recording first.

    `verdicts` come from `verdict_data`. Without them, nothing shows what any evaluator thought.
    """
    conversation = recording.conversation
    turns = [_turn(turn) for turn in conversation.turns] if conversation else []
    # An `@system` may answer a script without recording a conversation. Its input is then data.
    is_chat = conversation is not None or (case.script is not None and recording.output is None)
    if is_chat:
        turns += _unanswered(case, recording)
    return filled(
        input=None if is_chat or case.input is None else as_text(case.input),
        about=[[label, as_text(value)] for label, value in _about(case, recording, is_chat)],
        metadata=_short_metadata(case),
        history=[_earlier(message) for message in _history(conversation)],
        turns=turns,
        ended=_ending(conversation),
        output=None if recording.output is None else as_text(recording.output),
        error=recording.error,
        traceback=recording.traceback,
        state=_end_state(recording),
        verdicts=list(verdicts),
    )


def verdict_data(judgment: Judgment, *, is_beyond: bool = False) -> list[Any]:
    """Criterion, turn (0 for the whole case), outcome, word and reason.

    A value that `is_beyond` a rule's limit is drawn as a failure.
    """
    outcome = "fail" if is_beyond else {True: "pass", False: "fail", None: ""}[judgment.passed]
    if judgment.error is not None:
        outcome = "missing"
    reason = "\n".join(filter(None, [judgment.error, judgment.rationale]))
    return [judgment.criterion, judgment.turn or 0, outcome, judgment.word, reason]


def _about(case: Case, recording: Recording, is_chat: bool) -> Iterator[tuple[str, Any]]:
    """The parts of the row that are not drawn as messages."""
    if is_chat and isinstance(case.input, dict):
        drawn = ("turns", "history") if _history(recording.conversation) else ("turns",)
        for key, value in case.input.items():
            if key not in drawn:
                yield "system prompt" if key == "system" else key, value
    elif is_chat and case.input is not None:
        yield "input", case.input
    conversation = recording.conversation
    if conversation and conversation.instructions and "system" not in case.metadata:
        yield "instructions", conversation.instructions
    if case.expected is not None:
        yield "expected", case.expected
    if metadata := _short_metadata(case):
        yield "metadata", metadata
    for key, value in case.metadata.items():
        if key not in metadata:
            yield "system prompt" if key == "system" else key, value


def _short_metadata(case: Case) -> Data:
    """A log's system prompt is among its metadata, and would bury the rest."""
    return {
        key: value
        for key, value in case.metadata.items()
        if not (isinstance(value, str) and len(value) > _LONG_TEXT)
    }


def _history(conversation: Conversation | None) -> tuple[Data, ...]:
    return conversation.history if conversation else ()


def _earlier(message: Data) -> Data:
    content = message.get("content")
    return filled(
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
    return filled(
        asked=turn.asked,
        approval=turn.approval is not None,
        simulated=turn.asked_by != "script",
        steps=steps,
        remarks=list(wording.turn_remarks(turn)),
    )


def _tool_call(call: ToolCall) -> list[Any]:
    """`tool`, its name, its arguments, its result or error where that is known, and its status."""
    outcomes = [call.result] if call.has_result else []
    if call.error is not None:
        outcomes.append(call.error)
    outcome = "\n".join(map(as_text, outcomes)) if outcomes else None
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


def _ending(conversation: Conversation | None) -> str | None:
    if conversation is None:
        return None
    words = {
        "user_ended": "the user had no more to say",
        "max_turns": "at the limit of turns",
        "nothing_to_approve": "the script answers an approval that the assistant did not ask for",
    }
    if conversation.ended:
        return words.get(conversation.ended, conversation.ended)
    return "cut short" if conversation.truncated else None


def _end_state(recording: Recording) -> str | None:
    conversation = recording.conversation
    if conversation is not None and conversation.state_error is not None:
        return f"could not be read: {conversation.state_error}"
    state = recording.state
    if state is None and conversation is not None:
        state = conversation.end_state
    return None if state is None else as_text(state)


def task_data(judge: EvaluatorSpec, *, rubric: str, context: str) -> Data:
    """What the person is asked of every conversation. Mask the rubric and the context first."""
    return filled(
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
    return filled(
        case=case.id,
        turn=turn,
        plays=[_play(case, recording, turn) for recording in recordings],
        instructions=instructions.pop() if len(instructions) == 1 else None,
        expected=None if reference is None else as_text(reference),
    )


def _instructions(case: Case, recording: Recording) -> str | None:
    own = recording.conversation.instructions if recording.conversation else None
    given = own or case.metadata.get("system")
    return given if isinstance(given, str) else None


def _play(case: Case, recording: Recording, turn: int | None) -> Data:
    """The conversation alone, without what the page shows beside it."""
    conversation = recording.conversation
    if conversation is not None:
        conversation = attrs.evolve(conversation, instructions=None)
    play = conversation_data(
        attrs.evolve(case, expected=None, metadata={}),
        attrs.evolve(recording, conversation=conversation),
    )
    if turn is None:
        return play
    before = {part: play[part] for part in ("about", "history") if part in play}
    return before | {"turns": play["turns"][:turn]}


# The page's list of cases, each with all of its trials, its baseline's and its replays.
# `Links` says which of them stand behind a rule or a cause, and gives their addresses in the page.

# Each tag's label and tone, in the order of the list.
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
_RANKS = {tag: rank for rank, tag in enumerate(_TAGS)}

_Planned = tuple[Case, Trial | None]


class _Shared:
    """Keeps each value once and numbers it, since a page opens in proportion to its size.

    A system prompt is the same in every conversation, and most lists of verdicts are alike.
    scripts/report.js puts the values back.
    """

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._numbers: dict[str, int] = {}

    def _number(self, value: Any) -> int:
        number = self._numbers.setdefault(repr(value), len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number

    def take_from(self, play: Data) -> None:
        for name in "about", "history", "turns":
            if name in play:
                play[name] = [self._number(item) for item in play[name]]
        for name in "verdicts", "metadata":
            if name in play:
                play[name] = self._number(play[name])


def case_list(result: Result, links: Links) -> Data:
    candidates = [_Candidate(result, arm, links) for arm in links.candidates]
    ranked = [
        (rank, filled(arm=number) | case)
        for number, candidate in enumerate(candidates)
        for rank, case in candidate.cases()
    ]
    cases = [case for _, case in sorted(ranked, key=lambda pair: pair[0])]
    shared = _Shared()
    for play in (play for case in cases for play in case["plays"]):
        shared.take_from(play)
    # A filter that could have matched is offered even if nothing does, since "none" is an answer.
    offered = {tag for candidate in candidates for tag in candidate.possible_tags()}
    offered.update(tag for case in cases for tag in case["tags"])
    return {
        "arms": [candidate.facts() for candidate in candidates],
        "tags": _TAGS,
        "filters": [tag for tag in _TAGS if tag in offered],
        "links": links.titles,
        "shared": shared.values,
        "cases": cases,
    }


def _by_case(planned: Iterable[_Planned]) -> dict[str, list[_Planned]]:
    found = collections.defaultdict(list)
    for case, trial in planned:
        found[case.id].append((case, trial))
    return {key: sorted(own, key=lambda one: one[0].repeat) for key, own in found.items()}


class _Candidate:
    """One system on one suite, with its baseline where it has one."""

    def __init__(self, result: Result, arm: Arm, links: Links) -> None:
        self._arm = arm
        self._links = links
        self._scores = {s.criterion: s.score_range for s in arm.suite.evaluators if s.score_range}
        self._not_reached = result.not_reached
        self._pair = links.comparison_of(arm)
        self._baseline = links.baseline_of(arm)
        self._trials = _by_case(arm)
        self._baseline_trials = _by_case(self._baseline or ())
        self._edited = set(self._pair.changed_cases if self._pair else ())
        self._replays = collections.defaultdict(list)
        for replay in arm.replays:
            self._replays[replay.trial.case_id].append(replay.trial)
        self._preferences = collections.defaultdict(list)
        for preference in arm.preferences:
            self._preferences[preference.key].append(preference)
        decisions = [d for d in result.decisions if wording.of_arm([d.measured], arm)]
        self._limits = [
            (decision, spec, decision.measured.case_ids and set(decision.measured.case_ids))
            for decision in decisions
            if not decision.measured.baseline and (spec := _evaluator_of(decision, arm))
        ]
        """Each threshold rule, with its evaluator and the cases of its slice."""
        self._low_is_good = {d.metric for d in decisions if _wants_low(d)}
        regressions = [decision.regressions for decision in decisions if decision.regressions]
        self._counts_regressions = bool(regressions)
        self._broke = {case_id for found in regressions for case_id in found.broke}
        self._flaky = {case_id for found in regressions for case_id in found.flaky}
        for stability in wording.of_arm(result.stability, arm):
            self._flaky.update(stability.flaky)

    def facts(self) -> Data:
        sides = [self._arm, self._baseline] if self._baseline else [self._arm]
        judges = {criterion for side in sides for criterion in side.suite.judges}
        judges.update(spec.criterion for spec in self._arm.suite.pairwise)
        return filled(
            name=wording.arm_name(self._arm),
            system=self._arm.system if self._arm.system != "default" else "",
            baseline=self._baseline and _baseline_name(self._baseline),
            judges=sorted(judges),
        )

    def possible_tags(self) -> Iterator[str]:
        yield from ("failing", "missing")
        if self._pair is not None:
            yield from ("worse", "better")
        if self._counts_regressions:
            yield from ("broke", "flaky")
        if len(self._trials) < len(self._arm.suite.cases):
            yield "flaky"

    def cases(self) -> Iterator[tuple[tuple[int, float, float], Data]]:
        """Each case, after its place in the list: by its worst tag, its passes and its scores."""
        for case_id in self._trials | self._baseline_trials:
            own = self._trials.get(case_id)
            if own is None:  # The candidate has lost a case that the baseline has.
                own = [(self._baseline_trials[case_id][0][0], None)]
            plays = [self._trial(case, trial) for case, trial in own]
            plays += self._others(own[0][0])
            tags = self._case_tags(case_id, plays[: len(own)])
            case = filled(
                id=case_id,
                tags=tags,
                change=self._change(case_id),
                worse=self._worse_on(case_id),
                plays=plays,
                pair=self._opening_pair(case_id, own, plays, is_flaky="flaky" in tags),
                shrunk=[
                    f"shrunk-{self._links.number_of(self._arm)}-{number}"
                    for number, shrunk in enumerate(self._arm.shrunk)
                    if shrunk.key[2] == case_id
                ],
            )
            score = min(self._merit(trial, self._scores) for _, trial in own)
            n_passing = sum(play["tags"] == ["passing"] for play in plays[: len(own)])
            yield (_RANKS[tags[0]], n_passing / len(own), score), case

    def _worse_on(self, case_id: str) -> tuple[str, ...]:
        return self._pair.worse.get(case_id, ()) if self._pair else ()

    def _play(self, case: Case, trial: Trial | None) -> Data:
        """Any trial, the baseline's or a replay too. All are held to the same limits."""
        tags = _trial_tags(trial)
        notes = [wording.trouble(trial) if trial else "did not run"]
        verdicts = []
        for judgment in trial.judgments if trial else ():
            missed = [
                f"{judgment.criterion} is {judgment.word}, wanted {decision.requirement}"
                for decision, spec, in_slice in self._limits
                if judgment.passed is not False
                and (in_slice is None or case.id in in_slice)
                and _is_beyond(decision, spec, judgment)
            ]
            verdicts.append(verdict_data(judgment, is_beyond=bool(missed)))
            if missed and "beyond" not in tags:
                tags.append("beyond")
                notes.append(missed[0])
        if trial is None and self._key(case) in self._not_reached:
            tags = ["unreached"]
            notes = ["not played, since the gate was already settled"]
        data = conversation_data(case, trial.recording if trial else Recording(), verdicts)
        data |= filled(repeat=case.repeat or None)
        return _tagged(data, tags, notes)

    def _key(self, case: Case) -> tuple[str, str, str, int]:
        return self._arm.suite.name, self._arm.system, case.id, case.repeat

    def _trial(self, case: Case, trial: Trial | None) -> Data:
        """One of the candidate's own trials, with what only those have."""
        key = self._key(case)
        play = self._play(case, trial)
        tags = play["tags"]
        notes = [play.pop("trouble", "")]
        if trial and (unevaluated := self._arm.suite.unevaluated(trial)):
            tags.append("missing")
            notes.append(f"not evaluated on {', '.join(unevaluated)}")
        if tags == ["passing"] and any(name in self._scores for name in self._worse_on(case.id)):
            tags = ["scored"]  # Its checks passed, but "Passing" would hide that its score fell.
        preferences = [_preference(one) for one in self._preferences.get(key, ())]
        if any(outcome == "fail" for _, _, outcome, _, _ in preferences):
            tags.append("lost")
        if trial and key in self._not_reached:
            notes.append("not counted, since the gate was already settled")
        play |= filled(preferences=preferences, links=self._links.to_trial(key))
        return _tagged(play, tags, notes)

    def _others(self, case: Case) -> Iterator[Data]:
        """The baseline's trials of a case, and then its replays."""
        for row, trial in self._baseline_trials.get(case.id, ()):
            yield self._play(row, trial) | {"kind": "baseline"}
        for replay in self._replays.get(case.id, ()):
            yield self._play(case, replay) | {"kind": "replay"}

    def _case_tags(self, case_id: str, trials: list[Data]) -> list[str]:
        tags = {tag for trial in trials for tag in trial["tags"]}
        if {"failing", "passing"} <= tags:
            tags.add("flaky")
        if len(tags) > 1:
            tags.discard("unreached")
        if tags - {"passing", "scored"}:
            tags -= {"passing", "scored"}
        groups = {
            "broke": self._broke,
            "flaky": self._flaky,
            "edited": self._edited,
            "worse": self._pair.worse if self._pair else (),
            "better": self._pair.better if self._pair else (),
        }
        tags.update(tag for tag, case_ids in groups.items() if case_id in case_ids)
        return sorted(tags, key=_RANKS.__getitem__)

    def _change(self, case_id: str) -> str:
        if self._pair is None:
            return ""
        sides = {"worse": self._pair.worse.get(case_id), "better": self._pair.better.get(case_id)}
        return "; ".join(f"{way} on {', '.join(names)}" for way, names in sides.items() if names)

    def _opening_pair(
        self, case_id: str, own: list[_Planned], plays: list[Data], *, is_flaky: bool
    ) -> list[int]:
        """The plays to show first: the worst trial, after the best one to compare it with.

        That is the baseline's, except where the case is flaky: then it is one of its own.
        """
        if len(plays) == 1:
            return [0]
        trials = [trial for _, trial in (*own, *self._baseline_trials.get(case_id, ()))]
        trials += self._replays.get(case_id, ())

        def merit(index: int) -> tuple[bool, float, int, int, float]:
            play = plays[index]
            failures = sum(verdict[2] == "fail" for verdict in play.get("verdicts", ()))
            tag = play["tags"][0]
            on_worse = self._merit(trials[index], self._worse_on(case_id)) if self._pair else 0
            on_scores = self._merit(trials[index], self._scores)
            return tag == "unreached", on_worse, _RANKS[tag], -failures, on_scores

        merits = [merit(index) for index in range(len(plays))]
        worst = min(range(len(own)), key=merits.__getitem__)
        baseline = [index for index, play in enumerate(plays) if play.get("kind") == "baseline"]
        better = [
            index
            for index, play in enumerate(plays)
            if index not in baseline
            and not {"missing", "unreached"}.intersection(play["tags"])
            and merits[index] > merits[worst]
        ]
        choice = better if better and (is_flaky or not baseline) else baseline
        return [max(choice, key=merits.__getitem__), worst] if choice else [worst]

    def _merit(self, trial: Trial | None, criteria: Iterable[str]) -> float:
        """The sum of each criterion's mean, scaled to be 0 at its worst and 1 at its best."""
        if trial is None or trial.recording.error is not None:
            return -1
        total = 0.0
        for name in criteria:
            low, high = self._scores.get(name, (0, 1))
            own = [j for j in trial.judgments if j.criterion == name]
            values = [j.score if j.passed is None else j.passed for j in own]
            if seen := [(value - low) / (high - low) for value in values if value is not None]:
                share = statistics.fmean(seen)
                total += 1 - share if name in self._low_is_good else share
        return total


def _wants_low(decision: Decision) -> bool:
    least, most = decision.limits
    return least is None and most is not None


def _tagged(play: Data, tags: list[str], notes: list[str]) -> Data:
    """Any trouble takes the place of `passing` and `scored`."""
    troubles = set(tags) - {"passing", "scored"}
    ordered = sorted(troubles or tags, key=_RANKS.__getitem__)
    return play | filled(tags=ordered, trouble="; ".join(filter(None, notes)))


def _baseline_name(arm: Arm) -> str:
    """A stored baseline's `system` starts with its run's id, which its trials do without."""
    name = next((trial.system for trial in arm.trials.values()), "baseline")
    return "baseline" if name in ("baseline", "default") else f"baseline ({name})"


def _trial_tags(trial: Trial | None) -> list[str]:
    if trial is None:
        return ["missing"]
    tags = ["failing"] if trial.failed else []
    if trial.missing:
        tags.append("missing")
    return tags or ["passing" if any(j.passed for j in trial.judgments) else "scored"]


def _preference(preference: Preference) -> list[object]:
    """In the shape of a verdict on the whole case."""
    judgment = preference.judgment
    reason = judgment.error or judgment.rationale
    return [judgment.criterion, 0, *wording.preference_outcome(judgment), reason]


class Links:
    """scripts/report.js reads the addresses that this writes."""

    def __init__(self, result: Result) -> None:
        self.candidates = [arm for arm in result.arms if not arm.is_baseline]
        self.titles: dict[str, str] = {}
        """What each set of conversations is, by its name."""
        self._arms = {(arm.suite.name, arm.system): arm for arm in result.arms}
        self._numbers = {(arm.suite.name, arm.system): n for n, arm in enumerate(self.candidates)}
        self._pairs = {(pair.suite, pair.system): pair for pair in result.comparisons}
        self._sets: dict[TrialKey, list[str]] = collections.defaultdict(list)
        self._of_decision: dict[int, tuple[str, int]] = {}
        for number, decision in enumerate(result.decisions, 1):
            arm = self._arms.get((decision.measured.suite, decision.system))
            if arm is None or decision.state is State.PASS:
                continue
            keys = set(self._counting_against(decision, arm)) - result.not_reached
            title = f"Counts against {wording.rule_name(decision, result)}"
            self._add(f"rule-{number}", title, keys)
            self._of_decision[id(decision)] = f"rule-{number}", len({key[2] for key in keys})
        for number, cause in enumerate(causes.causes(result.failure_groups), 1):
            self._add(f"cause-{number}", f"One cause: {causes.title(cause)}", cause.trials)

    def _add(self, name: str, title: str, keys: Iterable[TrialKey]) -> None:
        self.titles[name] = title
        for key in keys:
            self._sets[key].append(name)

    def _counting_against(self, decision: Decision, arm: Arm) -> Iterator[TrialKey]:
        """The planned trials that hold a rule back: by their values, or by having none."""
        spec = _evaluator_of(decision, arm)
        moved = self._moved(decision, arm, spec)
        lost = {
            preference.key
            for preference in arm.preferences
            if preference.judgment.criterion == decision.metric
            and wording.preference_outcome(preference.judgment)[0] in ("fail", "missing")
        }
        in_slice = None if decision.measured.case_ids is None else set(decision.measured.case_ids)
        for case, trial in arm:
            key = arm.suite.name, arm.system, case.id, case.repeat
            if in_slice is not None and case.id not in in_slice:
                continue
            if case.id in moved or key in lost or (spec and _holds_back(decision, spec, trial)):
                yield key

    def _moved(self, decision: Decision, arm: Arm, spec: EvaluatorSpec | None) -> set[str]:
        """The cases that got worse; for a rule with a limit on each side, those that changed."""
        if (found := decision.regressions) is not None:
            is_broad = "more_failures_than_baseline" in decision.reasons
            return {*found.broke, *found.unknown, *(found.flaky if is_broad else ())}
        pair = self.comparison_of(arm)
        if pair is None or spec is None or not decision.measured.baseline:
            return set()
        sides = [pair.worse] if None in decision.limits else [pair.worse, pair.better]
        return {case for side in sides for case, names in side.items() if spec.criterion in names}

    def number_of(self, arm: Arm) -> int:
        return self._numbers[arm.suite.name, arm.system]

    def comparison_of(self, arm: Arm) -> Comparison | None:
        return self._pairs.get((arm.suite.name, arm.system))

    def baseline_of(self, arm: Arm) -> Arm | None:
        pair = self.comparison_of(arm)
        return self._arms[pair.baseline_suite, pair.baseline] if pair else None

    def to_trial(self, key: TrialKey) -> list[str]:
        """The names of the sets that hold a trial."""
        return self._sets.get(key, [])

    def n_against(self, decision: Decision) -> int:
        """How many cases count against a rule that did not pass."""
        return self._of_decision.get(id(decision), ("", 0))[1]

    def decision(self, decision: Decision) -> str:
        return "#" + urlencode({"only": self._of_decision[id(decision)][0]})

    def cause(self, number: int) -> str:
        return "#" + urlencode({"only": f"cause-{number}"})

    def tagged(self, tag: str) -> str:
        return "#" + urlencode({"show": tag})

    def metadata(self, key: str, value: str) -> str:
        return "#" + urlencode({"q": f'meta:"{key}={value}"'}, errors="replace")

    def case(self, suite: str, system: str, case_id: str, repeat: int | None = None) -> str | None:
        """None for a baseline, whose trials are shown with its candidate's."""
        number = self._numbers.get((suite, system))
        if number is None:
            return None
        fields: dict[str, object] = {"case": case_id}
        if number:
            fields["arm"] = number
        if repeat is not None:
            fields["trial"] = f"t{repeat}"
        return "#" + urlencode(fields, errors="replace")


def _evaluator_of(decision: Decision, arm: Arm) -> EvaluatorSpec | None:
    """None for a pairwise judge, whose verdicts are in no trial."""
    name = decision.metric.removesuffix(f".pass^{decision.measured.power}")
    return next((spec for spec in arm.suite.evaluators if name in spec.metrics), None)


def _is_beyond(decision: Decision, spec: EvaluatorSpec, judgment: Judgment) -> bool:
    """Whether a value is on the wrong side of a `min` or a `max`, as a score of 1 may be."""
    if judgment.criterion != spec.criterion or decision.measured.baseline:
        return False
    value = spec.value(judgment, spec.metrics.get(decision.metric))
    least, most = decision.limits
    if value is None:
        return False
    return (least is not None and value < least) or (most is not None and value > most)


def _holds_back(decision: Decision, spec: EvaluatorSpec, trial: Trial | None) -> bool:
    if decision.regressions is not None:
        return False
    own = [j for j in trial.judgments if j.criterion == spec.criterion] if trial else []
    if not own or any(judgment.error is not None for judgment in own):
        return True
    if decision.limits == (None, None):  # The rule counts failures.
        label = spec.metrics.get(decision.metric)
        return any(spec.value(judgment, label) == 0 for judgment in own)
    return any(_is_beyond(decision, spec, judgment) for judgment in own)
