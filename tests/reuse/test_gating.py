"""What the gate makes of a run that reused replies, and which baselines it takes them from."""

import json
import os
import shutil
from pathlib import Path

import pytest
from model_server import Reply, chat, error, refused, sse, verdict
from reusing import CLIENT, GOOD, MARGIN, REGRESSIONS, Savings, model, rows, said, savings

from oloproof import SimulatedUser
from oloproof.cli import main
from oloproof.evaluators import MaxCost, MaxLatency, RubricJudge, evaluator


def exported(result, folder="main"):
    assert main(["export", result.run.id, f"--output={folder}"]) in (0, None)
    return folder


def failing_at(*places):
    """A model that gives a wrong answer to these of its calls, counted from 1."""
    calls = []

    def answer(received):
        calls.append(received)
        return chat("Sorry") if len(calls) in places else chat(f"Done {len(calls)}")

    return answer


def one_turn(size):
    return [{"id": f"c{n:02}", "turns": [f"hello {n}"]} for n in range(size)]


def test_a_fault_after_the_model_is_caught_and_no_replay_or_other_trial_clears_it(desk):
    desk.dataset = one_turn(2)
    desk.server.script(failing_at())
    desk.record(repeats=3, concurrency=1)
    # It shows on one reply only, so any new reply would pass.
    result = desk.reuse(desk.agent(after=lambda text: text.replace("Done 2", "")), repeats=3)
    assert desk.sent == 0
    assert result.gate.exit_code == 1
    assert result.decisions[0].regressions.broke == ("c00",)
    assert [replay.trial.repeat for replay in result.arms[-1].replays] == [1] * 4
    assert "the fault is in the code, and not in the model" in str(result)


def test_the_replays_of_a_touched_conversation_are_live(desk):
    desk.dataset = one_turn(1)
    desk.server.script(failing_at(2))
    desk.record()
    result = desk.reuse(desk.agent(prompt="Another."))
    assert result.decisions[0].regressions.flaky == ("c00",)
    assert savings(result) == Savings(reused_calls=0, live_calls=2, untouched=0)


def test_a_replayed_error_is_played_again_live_and_so_does_not_block_for_ever(desk):
    desk.server.script(error(500), model)
    desk.record(concurrency=1)
    result = desk.reuse()
    assert result.decisions[0].regressions.flaky == ("c0",)
    assert desk.sent == 4


def test_a_trial_is_paired_with_the_one_that_it_reused_and_not_with_the_mean(desk):
    desk.dataset = one_turn(20)
    desk.server.script(failing_at(*range(1, 60, 6), *range(5, 60, 6)))
    desk.record(repeats=3, concurrency=1)
    result = desk.reuse(policy=MARGIN)
    assert result.metric("good").estimate == 0.5
    assert result.decisions[0].measured.estimate == 0
    assert result.gate.exit_code == 0


@pytest.mark.parametrize(("losses", "wins", "code"), [(7, 0, 0), (8, 0, 1), (8, 1, 0)])
def test_the_test_for_a_broad_drop_is_a_sign_test(desk, losses, wins, code):
    """The second turn is live in each conversation, and its replays pass."""
    desk.dataset = [{"id": f"c{n:02}", "turns": ["hello", f"more {n}"]} for n in range(10)]
    desk.server.script(failing_at(*[56] * wins))
    desk.record(repeats=3, concurrency=1)
    desk.server.script(failing_at(*range(1, losses + 1)))

    def session():
        agent = desk.agent()()
        return lambda text: agent.ask(text.replace("more", "More"))

    result = desk.reuse(session, concurrency=1)
    assert result.gate.exit_code == code
    assert (result.decisions[0].reasons == ("more_failures_than_baseline",)) == bool(code)


def test_conversations_that_reused_nothing_are_tested_against_all_the_baselines_trials(desk):
    desk.dataset = one_turn(10)
    desk.server.script(failing_at(31, 32, 33, 34))
    desk.record(repeats=3)
    result = desk.reuse(desk.agent(prompt="Another."))
    assert result.decisions[0].reasons == ("more_failures_than_baseline",)


@pytest.mark.parametrize("rule", [{"min": 0.1}, {"max": 0.9}, {"kind": "superiority"}])
def test_a_rule_that_needs_a_new_sample_is_refused_before_and_after(desk, rule, capsys):
    desk.record()
    policy = {"rules": [{"metric": "good", **rule}]}
    with refused("the model is not sampled anew"):
        desk.reuse(desk.agent(prompt="Another."), policy=policy)
    assert desk.sent == 0
    Path("release.yaml").write_text(json.dumps(policy))
    bundle = exported(desk.reuse())
    assert main(["gate", bundle, "--policy=release.yaml"]) == 4
    assert "the model is not sampled anew" in capsys.readouterr().err


def test_a_run_that_reused_is_no_baseline_and_pairs_with_no_other(desk, capsys):
    other = desk.run()
    first = desk.record()
    reused = desk.reuse(record=True)
    for options in {}, {"reuse": True}:
        with refused("cannot be a baseline"):
            desk.run(baseline=reused.run.id, **options)
    assert desk.reuse(baseline="latest").run.reuses == first.run.id
    Path("release.yaml").write_text(json.dumps(REGRESSIONS))
    assert main(["compare", reused.run.id, other.run.id, "--policy=release.yaml"]) == 4
    assert "pairs only with that run" in capsys.readouterr().err


def test_a_baseline_with_no_recording_is_refused_before_anything_is_played(desk):
    desk.baseline = desk.run()
    with refused("has no recording of its model calls"):
        desk.reuse()
    with refused("from a stored baseline"):
        desk.run(offline=True)
    assert desk.sent == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line["tape"]["calls"].pop(),
        lambda line: line["tape"]["calls"][0].update(reply="{}"),
        lambda line: line["tape"].update(calls=7),
        lambda line: line["tape"].update(unusable="why not"),
        lambda line: line.pop("tape"),
    ],
)
def test_a_damaged_recording_is_refused_before_anything_is_played(desk, damage):
    desk.dataset = rows(2)
    cases = Path(exported(desk.record()), "cases.jsonl")
    lines = [json.loads(line) for line in cases.read_text().splitlines()]
    damage(lines[-1])
    cases.write_text("\n".join(map(json.dumps, lines)))
    with refused("is damaged", exit_code=2):
        desk.reuse(baseline="main")
    assert desk.sent == 0


def test_a_resume_goes_on_in_the_same_way_or_not_at_all(desk):
    capped = desk.record(max_conversations=3)
    with refused("it had --oloproof-record"):
        desk.run(resume=capped.run.id)
    desk.record(resume=capped.run.id)
    capped = desk.reuse(max_conversations=3)
    with refused("it had --oloproof-reuse"):
        desk.reuse(resume=capped.run.id, reuse=False)
    assert desk.reuse(resume=capped.run.id).reuse.untouched == 8


def test_offline_a_new_request_is_missing_even_if_the_agent_carries_on(desk):
    def session():
        agent = desk.agent(refund="refunded in full")()

        def ask(text):
            try:
                return agent.ask(text)
            except Exception:
                return "Done, I hope"

        return ask

    desk.record()
    result = desk.reuse(session, reuse=False, offline=True)
    assert desk.sent == 0
    assert result.gate.exit_code == 3
    assert result.decisions[0].regressions.unknown == ("c0", "c4")
    assert "it needs a live call, for the result of `refund`" in result.cases()[0].error
    assert savings(result) == Savings(reused_calls=30, live_calls=0, untouched=6)


@pytest.mark.parametrize("path", ["/v1/moderations", "/api/chat"])
def test_offline_a_key_is_stood_in_for_and_other_endpoints_are_stopped(desk, monkeypatch, path):
    def moderated(text):
        assert os.environ["OPENAI_API_KEY"] and os.environ["ANTHROPIC_API_KEY"]
        CLIENT.post(desk.server.origin + path, json={"model": "m", "input": text, "messages": []})
        return text

    desk.record()
    monkeypatch.setenv("OPENAI_API_KEY", "")
    result = desk.reuse(desk.agent(after=moderated), offline=True)
    assert desk.sent == 0
    assert "an endpoint that is not recorded" in result.cases()[0].error
    assert (os.environ["OPENAI_API_KEY"], os.environ.get("ANTHROPIC_API_KEY")) == ("", None)


def test_latency_leaves_a_reused_turn_out(desk):
    desk.evaluators = [GOOD, MaxLatency(seconds=60)]
    desk.record()
    every = {"rules": [{"metric": "*", "max_regressions": 0}]}
    result = desk.reuse(policy=every)
    assert (result.metric("max_latency").n_excluded, result.gate.exit_code) == (8, 0)
    assert result.cases()[0].conversation.turns[0].latency is None
    assert desk.reuse(desk.agent(prompt="Another.")).metric("max_latency").n_observed == 8
    margin = {"rules": [{**MARGIN["rules"][0], "metric": "max_latency"}]}
    with refused("compares latency"):
        desk.reuse(policy=margin)


def test_reused_usage_counts_for_max_cost_and_not_for_the_cap(desk):
    desk.evaluators = [GOOD, MaxCost(1.5)]
    desk.record()
    options = {"policy": None, "concurrency": 1}
    result = desk.reuse(desk.agent(refund="refunded in full"), max_cost=2.5, **options)
    assert (result.run.capped, result.metric("max_cost").estimate) == (None, 0)
    assert desk.reuse(desk.agent(prompt="Another."), max_cost=2.5, **options).run.capped


def with_a_judge_and_a_user(received):
    system = received.json["messages"][0]["content"]
    if "You play a person" in system:
        return chat(json.dumps({"done": False, "message": f"refund {os.urandom(4).hex()}"}))
    return chat(verdict()) if "Polite?" in system else model(received)


def test_a_fork_needs_no_key_for_its_judges_and_its_simulated_user(desk, monkeypatch):
    desk.server.script(with_a_judge_and_a_user)
    monkeypatch.setenv("OPENAI_BASE_URL", desk.server.url)
    desk.dataset = [{"id": f"c{n}", "input": {"goal": "a refund"}} for n in range(3)]
    desk.evaluators = [GOOD, RubricJudge(criterion="polite", rubric_text="Polite?", scope="turn")]
    options = {"user": SimulatedUser(max_turns=2), "judge": "openai:/j"}
    before = desk.record(**options)
    bundle = exported(before)
    shutil.rmtree(".oloproof")

    after = desk.reuse(baseline=bundle, offline=True, **options)
    assert said(after) == said(before)
    assert savings(after) == Savings(reused_calls=18, live_calls=0, untouched=3)
    assert after.metric("polite").n_observed == 6

    desk.evaluators[1] = RubricJudge(criterion="polite", rubric_text="Polite? Very?", scope="turn")
    assert desk.reuse(baseline=bundle, offline=True, **options).metric("polite").n_observed == 0
    assert desk.sent == 0


def test_a_judge_is_asked_only_about_what_it_has_not_seen(desk):
    asked = []

    def provider(request):
        asked.append(request.subject.output["answer"])
        return verdict()

    judge = RubricJudge(criterion="polite", rubric_text="Polite?", provider=provider)
    desk.evaluators = [GOOD, judge]
    desk.record()
    asked.clear()
    assert desk.reuse(desk.agent(refund="in full")).metric("polite").n_observed == 8
    assert len(asked) == 2
    assert all("in full" in answer for answer in asked)


def test_a_judge_is_asked_again_if_a_header_may_have_chosen_another_model(desk):
    def judge(**headers):
        settings = {"model": "j", "base_url": desk.server.url, "headers": headers}
        return [GOOD, RubricJudge(criterion="polite", rubric_text="Polite?", **settings)]

    desk.server.script(with_a_judge_and_a_user)
    desk.dataset = one_turn(1)
    desk.record(evaluators=judge(Route="lenient", Authorization="first"))
    desk.reuse(evaluators=judge(Route="lenient", Authorization="second"))
    assert desk.sent == 0
    desk.reuse(evaluators=judge(Route="strict"))
    assert desk.sent == 1  # Neither the recording nor the cache answered.


def test_offline_an_evaluator_that_needed_a_live_call_gives_no_verdict(desk):
    @evaluator(criterion="safe")
    def safe(subject):
        reply = CLIENT.post(f"{desk.server.url}/moderations", json={"input": "hello"})
        return not reply.json().get("flagged")

    desk.server.script(chat("Done"))
    desk.evaluators = [GOOD, safe]
    desk.record()
    result = desk.reuse(offline=True)
    assert (result.metric("safe").n_missing, result.gate.exit_code) == (8, 3)


def test_offline_a_callable_provider_cannot_reach_a_model(desk):
    def provider(request):
        return CLIENT.post(desk.url, json={"messages": request.messages}) and verdict()

    desk.dataset = one_turn(1)
    desk.record()
    desk.evaluators = [GOOD, RubricJudge(criterion="new", rubric_text="Kind?", provider=provider)]
    assert (desk.reuse(offline=True).metric("new").n_missing, desk.sent) == (1, 0)


def test_the_calls_of_an_async_provider_count_once(desk):
    async def provider(request):
        return CLIENT.post(desk.url, json={"messages": request.messages}) and '{"message": "hi"}'

    user = SimulatedUser(provider=provider, max_turns=1)
    desk.dataset = [{"input": {"goal": "a greeting"}}]
    assert "Recorded 2 model calls" in str(desk.record(user=user))


SECRET = "jane.doe@example.com"


def split(text):
    return [text[start : start + 3] for start in range(0, len(text), 3)]


def call_in_pieces(index, text):
    calls = ([{"index": index, "function": {"arguments": piece}}] for piece in split(text))
    return [{"choices": [{"delta": {"tool_calls": one}}]} for one in calls]


@pytest.mark.parametrize(
    "reply",
    [
        chat("Done", reasoning_content=f"It is {SECRET}"),
        Reply(json.dumps({"text": SECRET}).replace("@", "\\u0040").encode()),
        Reply({"content": [{"type": "tool_use", "input": {"id": 4111111111111111}}]}),
        Reply({"content": [{"type": "tool_use", "input": {SECRET: True}}]}),
        sse(*(("content_block_delta", {"delta": {"thinking": p}}) for p in split(SECRET))),
        sse(*sum(zip(call_in_pieces(0, SECRET), call_in_pieces(1, "! " * 99), strict=False), ())),
        Reply(f"no such user: {SECRET}".encode(), status=404),
    ],
)
def test_a_bundle_has_no_reply_that_holds_what_redact_names(desk, reply):
    def session():
        return lambda text: CLIENT.post(desk.url, json={"messages": [text]}) and "Done"

    desk.dataset = one_turn(2)
    desk.server.script(reply, chat("plain", created=4155550132))
    bundle = exported(desk.record(session, concurrency=1, redact=["email", "card", "phone"]))
    tapes = [
        json.loads(line)["tape"] for line in Path(bundle, "cases.jsonl").read_text().splitlines()
    ]
    assert [len(tape.get("calls", ())) for tape in tapes] == [0, 1]
    assert desk.reuse(session).reuse.untouched == 2
    assert desk.reuse(session, baseline=bundle).reuse.untouched == 1


def test_a_pair_whose_reply_was_masked_is_missing_or_only_the_leaks_would_be_drawn_again(desk):
    desk.dataset = one_turn(20)
    desk.server.script(*[chat(f"Write to {SECRET}")] * 5, chat("Done"))
    bundle = exported(desk.record(concurrency=1, redact=["email"]))
    assert SECRET not in Path(bundle, "cases.jsonl").read_text()
    result = desk.reuse(baseline=bundle, policy=MARGIN)
    measured = result.decisions[0].measured
    assert (desk.sent, measured.estimate, measured.n_missing) == (5, 0, 5)
    assert result.gate.exit_code == 3
    assert desk.reuse(baseline=bundle, policy=REGRESSIONS).gate.exit_code == 0


def test_a_masked_pair_is_missing_also_if_its_first_call_is_of_a_kind_never_recorded(desk):
    def session():
        agent = desk.agent()()

        def ask(text):
            CLIENT.post(f"{desk.server.url}/moderations", json={"input": text})
            return agent.ask(text)

        return ask

    desk.dataset = one_turn(2)
    desk.server.script(chat("fine"), chat(f"Write to {SECRET}"), chat("Done"))
    bundle = exported(desk.record(session, concurrency=1, redact=["email"]))
    assert desk.reuse(session, baseline=bundle, policy=MARGIN).decisions[0].measured.n_missing == 1


def test_no_key_header_or_prompt_is_in_a_recording(desk):
    key = "sk-Qw7Er8Ty9Ui0Op1As2Df3"
    headers = {"Authorization": f"Bearer {key}", "X-Team": "the-blue-team"}
    echo = error(401, f"Incorrect API key provided: {key}")
    desk.server.script(echo, Reply(chat("Done").body, headers={"Set-Cookie": "a=my-own-cookie"}))

    def send(url, body, headers):
        return CLIENT.post(url, json=body, headers=headers) and {"content": "Done"}

    exported(desk.record(desk.agent(send=send, headers=lambda: headers), concurrency=1))
    stored = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    for text in key, "the-blue-team", "my-own-cookie", "You handle refunds":
        assert text.encode() not in stored


def test_a_recording_grows_with_the_conversation_and_not_with_its_square(desk):
    def size(turns):
        desk.dataset = [{"turns": ["hello"] * turns}]
        line = Path(exported(desk.record()), "cases.jsonl").read_text()
        return len(json.dumps(json.loads(line)["tape"]))

    assert size(40) <= 10 * size(4)


def test_offline_a_new_judge_fetches_no_key_and_counts_no_call(desk):
    fetched = []
    desk.record()
    settings = {"model": "m", "base_url": desk.server.url, "api_key": lambda: fetched.append(1)}
    desk.evaluators = [GOOD, RubricJudge(criterion="new", rubric_text="Polite?", **settings)]
    result = desk.reuse(offline=True)
    assert (result.metric("new").n_missing, fetched, result.run.usage.calls) == (8, [], 0)
