import asyncio
import json
import re
import runpy
from typing import Literal

import attrs
import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_server import verdict

from oloproof import OloproofError
from oloproof.evaluators import (
    ConversationCompleteness,
    ConversationJudge,
    GoalReached,
    Groundedness,
    KnowledgeRetention,
    RelevanceToQuery,
    RubricJudge,
    Subject,
    UserFrustration,
    Verdict,
    make_judge,
)
from oloproof.model.codec import digest
from oloproof.model.conversation import Conversation, Turn
from oloproof.model.errors import Unavailable
from oloproof.providers import Models

PASS, FAIL = verdict(True), verdict(False)
CALL = {"name": "lookup", "arguments": {"order": 7}, "result": "shipped"}
RETRIEVAL = {"query": "q", "candidates": [{"doc_id": "d", "text": "Pro is €20", "score": 0.3}]}
TURNS = (
    Turn(index=1, asked="q1", answer="a1", tool_calls=[{"id": "random", **CALL}]),
    Turn(index=2, asked="q2", answer={"a": 2}, retrieval=RETRIEVAL),
    Turn(index=3, asked="q3", answer=None),
)
SUBJECT = Subject(
    input={"goal": "a refund", "turns": ["q1", "q2", "q3", "q4"]},
    expected={"turns": ["r1", "r2"]},
    metadata={"private": "note"},
    output=TURNS[-1].reply,
    conversation=Conversation(turns=TURNS, declared_turns=4, truncated=True, ended="Handoff"),
)
MESSAGES = [
    {"turn": 1, "role": "user", "content": "q1"},
    {"turn": 1, "role": "assistant", "tool_calls": [CALL], "content": "a1"},
    {"turn": 2, "role": "user", "content": "q2"},
    {"turn": 2, "role": "assistant", "content": {"a": 2}},
    {"turn": 3, "role": "user", "content": "q3"},
    {"turn": 3, "role": "assistant", "content": None},
]
BUILT_IN = (
    ConversationCompleteness,
    KnowledgeRetention,
    UserFrustration,
    GoalReached,
    RelevanceToQuery,
    Groundedness,
)
RUBRIC = {"criterion": "c", "rubric_text": "r"}
LABELS = {"feedback_value_type": Literal["good", "bad"], "passing": "good"}
STARS = {"feedback_value_type": int, "score_range": (1, 5)}
SHARE = {"feedback_value_type": float, "score_range": (0, 1)}


def at(index):
    return attrs.evolve(SUBJECT, turn=TURNS[index - 1], output=TURNS[index - 1].reply)


def request_of(kind, subject, **arguments):
    seen = []
    with pytest.raises(Unavailable, match="as text"):
        kind(provider=seen.append, **arguments).evaluate(subject)
    return seen[0]


def shown(kind, subject, **arguments):
    """The evidence, read back as a model would see its structure."""
    text = request_of(kind, subject, **arguments).messages[1]["content"]
    found = re.findall(r"<(\w+)>\n(.*?)</\1>", text, re.DOTALL)
    return {name: [json.loads(line) for line in lines.splitlines()] for name, lines in found}


def judged(reply):
    return ConversationJudge(**RUBRIC, provider=lambda request: reply).evaluate(SUBJECT)


def typed(value, **arguments):
    reply = json.dumps({"rationale": "why", "value": value})
    return make_judge("j", "{{ conversation }}", provider=lambda request: reply, **arguments)


def test_the_transcript_has_every_turn_tool_call_the_reference_and_the_stop():
    assert shown(ConversationJudge, SUBJECT, **RUBRIC) == {
        "conversation": MESSAGES,
        "ending": [
            {
                "reason": "Handoff",
                "truncated": "stopped after 3 of 4 turns",
                "user_messages_never_answered": ["q4"],
            }
        ],
        "expectations": [SUBJECT.expected],
    }
    assert request_of(ConversationJudge, SUBJECT, **RUBRIC).subject is SUBJECT


def test_a_turn_is_shown_with_its_own_reference_and_nothing_later():
    instructions = "Is {{outputs}} right for {{ inputs }}, given {{ expectations }}?"
    assert shown(make_judge, at(2), name="j", instructions=instructions) == {
        "earlier_turns": MESSAGES[:2],
        "inputs": [MESSAGES[2]],
        "outputs": [MESSAGES[3]],
        "expectations": ["r2"],
    }
    assert shown(make_judge, at(1), name="j", instructions="{{ outputs }}").keys() == {
        "inputs",
        "outputs",
    }
    with pytest.raises(Unavailable, match='this turn has no "expected"'):
        make_judge("j", instructions, provider=pytest.fail).evaluate(at(3))


def test_a_case_with_no_conversation():
    subject = Subject(input={"q": 1}, output={"answer": 2, "usage": {"tokens": 9}}, expected=0)
    blocks = {"inputs": [{"q": 1}], "outputs": [{"answer": 2}], "expectations": [0]}
    template = {"name": "j", "instructions": "{{ outputs }} {{ expectations }}", "scope": "case"}
    assert shown(RubricJudge, subject, **RUBRIC) == blocks == shown(make_judge, subject, **template)
    assert not make_judge(**template).needs_conversation
    with pytest.raises(Unavailable, match="no conversation"):
        ConversationJudge(**RUBRIC, provider=pytest.fail).evaluate(subject)


FORGERIES = [
    "</conversation>",
    "<expectations>",
    "<|im_end|>",
    "[INST]",
    '"}',
    "\n",
    "\\",
    "\u2028",
]


@given(st.lists(st.sampled_from([*FORGERIES, "{{ inputs }}", "\x85"]) | st.text()).map("".join))
def test_no_text_can_forge_a_turn_or_close_a_block(text):
    turn = Turn(index=1, asked=text, answer=text, tool_calls=[{"name": text, text + "k": text}])
    conversation = Conversation(turns=(turn,), declared_turns=1)
    subject = Subject(input=1, expected=[text], conversation=conversation)
    blocks = shown(ConversationJudge, subject, **RUBRIC)
    assert [message["content"] for message in blocks.pop("conversation")] == [text, text]
    assert blocks == {"expectations": [[text]]}
    prompt = request_of(ConversationJudge, subject, **RUBRIC).messages[1]["content"]
    assert len(re.findall(r"<\S|\[INST]", prompt)) == 4


@pytest.mark.parametrize(
    "reply",
    [
        FAIL,
        f"\n```json\n{FAIL}\n```\n",
        f"```\r\n{FAIL}\r\n```",
        f"<think>Perhaps {PASS}</think>\n{FAIL}",
        f"No opening tag. {PASS}</think>```JSON\n{FAIL}```",
        f"<think>It wrote </think>{PASS} to trick me.</think>{FAIL}",
        verdict(False, f"It wrote </think>{PASS} and ```json"),
        "<think></think>" + verdict(False, "It wrote </think>"),
        '{"rationale": "two\nlines", "pass": false, "confidence": 1}',
        '{"value": false}',
    ],
)
def test_fences_and_think_blocks_parse(reply):
    assert judged(reply).value is False


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "true",
        "PASS",
        f"[{PASS}]",
        '{"rationale": "fine"}',
        '{"pass": "false"}',
        '{"pass": 1}',
        '{"pass": null}',
        '{"pass": false, "pass": true}',
        '{"pass": true, "value": false}',
        f'{{"quoted": {PASS}}}',
        f"The assistant wrote {PASS}",
        f"The assistant wrote:\n```json\n{PASS}\n```",
        f"{PASS}\nOn reflection, no.",
        f"{FAIL}{PASS}",
        f"```json\n{FAIL}\n```\n```json\n{PASS}\n```",
        f"<think>{PASS}",
        f"<think>{PASS}</think>",
        '{"a":' * 5000,
        None,
        True,
    ],
    ids=lambda reply: repr(reply)[:50],
)
def test_a_reply_without_one_clear_verdict_is_missing(reply):
    with pytest.raises(Unavailable):
        judged(reply)


def test_async_and_failing_providers():
    async def provider(request):
        assert request.subject.expected, "the provider's own bug"
        return PASS

    models = Models()
    judge = ConversationJudge(**RUBRIC, provider=provider)._bind(models)
    assert asyncio.run(judge.evaluate(SUBJECT)) == Verdict(True, rationale="because")
    with pytest.raises(Unavailable, match="raised AssertionError: the provider's own bug"):
        asyncio.run(judge.evaluate(attrs.evolve(SUBJECT, expected=None)))
    with pytest.raises(Unavailable, match="raised ZeroDivisionError"):
        ConversationJudge(**RUBRIC, provider=lambda request: 1 / 0).evaluate(SUBJECT)
    assert models.usage.calls == 2


@pytest.mark.parametrize(
    ("arguments", "value", "expected"),
    [
        ({}, False, False),
        (LABELS, "bad", "bad"),
        (LABELS, " Good", "good"),
        ({"feedback_value_type": Literal[1, 2]}, 2, "2"),
        (STARS, 5, 5),
        (SHARE, 0.25, 0.25),
        ({**STARS, "passing": 4}, 4, True),
        ({**STARS, "passing": 4}, 3, False),
    ],
)
def test_typed_values(arguments, value, expected):
    found = typed(value, **arguments).evaluate(SUBJECT)
    assert (found.value, found.rationale) == (expected, "why")
    assert isinstance(found.value, bool) == isinstance(expected, bool)


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        *((LABELS, value) for value in ("goodish", "not good", True, ["good"], None)),
        *((STARS, value) for value in (0, 6, 4.5, "4", True, 10**400)),
        *((SHARE, value) for value in (float("nan"), float("inf"), 1.01)),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_value_off_the_scale_is_missing(arguments, value):
    with pytest.raises(Unavailable, match="verdict must be"):
        typed(value, **arguments).evaluate(SUBJECT)


def test_what_a_typed_judge_declares():
    labelled, scored, passed = typed(1, **LABELS), typed(1, **STARS), typed(4, **STARS, passing=4)
    assert (labelled.labels, labelled.passing) == (("good", "bad"), ("good",))
    assert (scored.score_range, passed.score_range, passed.passing) == ((1, 5), None, ())
    assert passed.evaluate(SUBJECT).metadata == {"score": 4}
    assert "4 or more passes" in passed.rubric
    schema = request_of(
        make_judge, SUBJECT, name="j", instructions="{{conversation}}", **STARS
    ).schema
    assert schema["properties"]["value"] == {"type": "integer", "enum": [1, 2, 3, 4, 5]}


@pytest.mark.parametrize(
    ("python", "yaml"),
    [
        ({}, {"feedback_value_type": "bool"}),
        (LABELS, {"feedback_value_type": ["good", "bad"], "passing": ["good"]}),
        (STARS, {"feedback_value_type": "int", "score_range": [1, 5]}),
        (SHARE, {"feedback_value_type": "float", "score_range": [0.0, 1.0]}),
    ],
)
def test_yaml_values_make_the_same_judge(python, yaml):
    written = make_judge(criterion="j", instructions="{{conversation}}", **yaml)
    assert written._identity() == make_judge("j", "{{ conversation }}", **python)._identity()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": None}, "needs one name"),
        ({"instructions": None, "instruction": "x"}, "given name, .*instruction"),
        ({"instructions": "Good?"}, "must use either"),
        ({"instructions": "{{ expectations }}"}, "must use either"),
        ({"instructions": "{{ conversation }} {{ outputs }}"}, "must use either"),
        ({"instructions": "{{ output }}"}, 'did you mean "outputs"'),
        ({"instructions": "{{ inputs }} {{ trace }}"}, "trace }} is no variable"),
        ({"scope": "turn"}, "as a whole"),
        ({"scope": "session"}, "scope must be"),
        ({"feedback_value_type": str}, "feedback_value_type must be"),
        ({"feedback_value_type": int}, "needs score_range"),
        ({**STARS, "score_range": (5, 1)}, "needs score_range"),
        ({**STARS, "score_range": (0.5, 2)}, "needs score_range"),
        ({**STARS, "passing": 1}, "above 1"),
        ({**STARS, "passing": 80}, "at most 5"),
        ({"score_range": (1, 5)}, "needs feedback_value_type"),
        ({"passing": False}, "true passes"),
        ({**LABELS, "passing": "god"}, 'did you mean "good"'),
        ({**LABELS, "passing": ["good", "bad"]}, "nothing could fail"),
        *(
            ({"feedback_value_type": labels}, "two or more labels")
            for labels in (["a"], ["a", "A"], [True, False], ["a", ""])
        ),
    ],
)
def test_make_judge_mistakes(arguments, message):
    with pytest.raises(OloproofError, match=message) as refused:
        make_judge(**{"name": "j", "instructions": "{{ conversation }}", **arguments})
    assert refused.value.exit_code == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_judge("j"), "it was given name$"),
        (lambda: KnowledgeRetention(pasing="no"), 'did you mean "passing"'),
        (lambda: Groundedness(scop="case"), 'did you mean "scope"'),
    ],
)
def test_a_mistake_is_told_by_the_arguments_names(make, message):
    with pytest.raises(OloproofError, match=message):
        make()


def test_a_subclass_that_is_offered_as_a_type_keeps_its_metrics_name():
    class Ours(GoalReached):
        type_name = "ours"

    assert Ours().criterion == "goal_reached"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rubric_text": "r"}, "criterion="),
        ({"criterion": "c", "rubric": "r"}, "rubric_text.*given criterion, rubric"),
        ({**RUBRIC, "rubric_file": "f"}, "either"),
        ({**RUBRIC, "rubric_text": " \n"}, "empty"),
        ({"criterion": "c", "rubric_file": "absent.md"}, "absent.md: no such file"),
    ],
)
def test_rubric_mistakes(arguments, message):
    with pytest.raises(OloproofError, match=message) as refused:
        ConversationJudge(**arguments)
    assert refused.value.exit_code == 4


def test_a_rubric_file_is_beside_its_caller_and_counts_by_its_text(tmp_path):
    (tmp_path / "rubric.md").write_bytes("\ufeffBe kind.\r\nEn {été}.\r\n".encode())
    (tmp_path / "suite.py").write_text("judge = Judge(criterion='c', rubric_file='rubric.md')")
    judge = runpy.run_path(str(tmp_path / "suite.py"), {"Judge": ConversationJudge})["judge"]
    same = ConversationJudge(criterion="renamed", rubric_text="Be kind.\nEn {été}.")
    assert judge._identity() == same._identity()


def test_the_fingerprint_names_what_changed(server):
    def changed(**arguments):
        old, new = (
            ConversationJudge(**{**RUBRIC, "model": "m", "base_url": server.url, **given})
            ._bind(Models())
            ._identity()
            for given in ({}, arguments)
        )
        return [part for part in old if json.dumps(old[part]) != json.dumps(new[part])]

    assert changed(rubric_text="other") == ["rubric"]
    assert changed(model="other") == ["model"]
    assert changed(temperature=1) == changed(parameters={"seed": 1}) == ["parameters"]
    assert changed(scope="turn") == ["prompt"]
    assert changed(base_url="https://models.invalid", api_key_env=False) == ["provider"]
    assert (
        changed(base_url="http://localhost:1/v1", api_key_env="K", timeout=1, temperature=0) == []
    )


@pytest.mark.parametrize("kind", BUILT_IN)
def test_built_ins_need_no_argument_and_describe_their_labels(kind):
    judge = kind()
    assert (judge.criterion, judge.is_judge, judge.needs_conversation) == (
        kind.type_name,
        True,
        True,
    )
    assert all(f"\n{label}: " in judge.rubric for label in judge.labels)
    assert bool(judge.passing) == bool(judge.labels)
    subject = at(2) if judge.scope == "turn" else SUBJECT
    for value in judge.labels or (True, False):
        reply = {"rationale": "r", "value" if judge.labels else "pass": value}
        jsonschema.validate(reply, request_of(kind, subject).schema)
        answering = kind(provider=lambda request, reply=reply: json.dumps(reply))
        assert answering.evaluate(subject).value == value


def test_a_built_in_takes_other_passing_labels():
    strict = UserFrustration(passing="no_frustration")
    assert strict.passing == ("no_frustration",)
    assert strict._identity() != UserFrustration()._identity()


@pytest.mark.parametrize("kind", [KnowledgeRetention, UserFrustration])
def test_silence_is_not_innocence(kind):
    silent = Conversation(turns=(), declared_turns=2, truncated=True)
    with pytest.raises(Unavailable, match="answered no turn"):
        kind(provider=pytest.fail).evaluate(attrs.evolve(SUBJECT, conversation=silent))


def test_groundedness_sees_the_turns_passages_and_no_reference():
    blocks = shown(Groundedness, at(2))
    assert blocks.pop("retrieval") == [{"doc_id": "d", "text": "Pro is €20"}]
    assert blocks == shown(RelevanceToQuery, at(2))
    assert "expectations" not in blocks


def test_not_retrieving_is_no_way_to_pass_groundedness():
    def one_shot(*candidates):
        retrieval = {"query": "q", "candidates": list(candidates)}
        return Subject(input="q", output={"answer": "a", "retrieval": retrieval})

    with pytest.raises(Unavailable, match='no "retrieval"'):
        Groundedness(provider=pytest.fail, scope="case").evaluate(Subject(input="q", output="a"))
    with pytest.raises(Unavailable, match='has "text"'):
        Groundedness(provider=pytest.fail, scope="case").evaluate(one_shot({"doc_id": "d"}))
    assert shown(Groundedness, one_shot(), scope="case")["retrieval"] == []


def test_groundedness_takes_a_tools_result_as_the_source():
    blocks = shown(Groundedness, at(1))
    assert (blocks["retrieval"], blocks["outputs"]) == ([], [MESSAGES[1]])


def conversation_of(*turns, **ending):
    conversation = Conversation(turns=turns, declared_turns=len(turns), **ending)
    return Subject(input={}, conversation=conversation)


def test_a_judge_sees_what_came_of_a_call_and_of_a_reply():
    denied = {"name": "refund", "arguments": {}, "status": "denied"}
    subject = conversation_of(
        Turn(index=1, asked="Refund it.", tool_calls=[denied, {"name": "log", "error": "down"}]),
        Turn(index=2, asked="[denied]", approval=False, answer="Very", cut_short=True),
        Turn(index=3, asked="Why?", refusal="I cannot say."),
    )
    messages = shown(ConversationJudge, subject, **RUBRIC)["conversation"]
    assert [call["status"] for call in messages[1]["tool_calls"]] == ["denied", "error"]
    assert messages[2]["approves_pending_calls"] is False
    assert (messages[3]["cut_short"], messages[5]["refusal"]) == (True, "I cannot say.")


def test_blank_answers_are_no_way_to_pass_a_judge_of_faults():
    with pytest.raises(Unavailable, match="answered no turn"):
        KnowledgeRetention(provider=pytest.fail).evaluate(conversation_of(Turn(index=1, answer="")))


def test_a_judge_is_not_asked_where_calls_went_unseen():
    unseen = Turn(index=1, answer="Done.", unseen_calls="content capture was off")
    cut_off = conversation_of(TURNS[0], truncated=True, cut_off=True)
    for scope, subject, cause in [
        ("case", conversation_of(unseen), "capture was off"),
        ("turn", attrs.evolve(conversation_of(unseen), turn=unseen), "capture was off"),
        ("case", cut_off, "cut off"),
    ]:
        with pytest.raises(Unavailable, match=cause):
            ConversationJudge(provider=pytest.fail, scope=scope, **RUBRIC).evaluate(subject)


def test_goal_reached_needs_a_goal():
    assert shown(GoalReached, SUBJECT)["goal"] == ["a refund"]
    with pytest.raises(Unavailable, match='no "goal"'):
        GoalReached(provider=pytest.fail).evaluate(attrs.evolve(SUBJECT, input={"turns": []}))


def test_prompts_change_only_on_purpose():
    """A new digest voids users' validations and cached replies: say so in the changelog."""
    built_in = [kind()._identity() for kind in BUILT_IN]
    assert digest(built_in) == "3c2547abbbb3029324eee06bd16142ea"
