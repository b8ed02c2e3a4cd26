"""Stopping early, caps, and the replays that confirm a regression, in every mode."""

import json
import random

import pytest
from commands import cli  # noqa: F401

import oloproof
from oloproof.evaluators import Contains

MODES = [["--oloproof-concurrency=1"], ["--oloproof-concurrency=8"]]
XDIST = ["-n2", "--oloproof-concurrency=3"]
GOOD = Contains(criterion="good", text="right")


def started(shop):
    return [text for text in shop.calls() if text.startswith("hello")]


def forget_calls(shop):
    (shop.path / "calls.log").unlink(missing_ok=True)


def decision(shop):
    (found,) = shop.result["gate"]["decisions"]
    return found["state"], found["n_observed"], found["n_missing"], found["lower"], found["upper"]


@pytest.fixture
def large(shop):
    """Nine in ten pass, and the failures are slower."""
    shop.cases(*(["fine"] * 9 + ["sleep 0.02 bad"]) * 20)
    shop.policy({"metric": "good", "min": 0.7}, stop_early=True)
    return shop


@pytest.mark.processes
def test_one_seed_gives_one_decision_whatever_the_order_the_speed_or_the_mode(large):
    assert large.run("--oloproof-seed=3").ret == 0
    serial = decision(large)
    assert (large.result["status"], serial[2]) == ("stopped_early", 0)
    assert len(started(large)) == serial[1] < 100
    rows = (large.path / "cases.jsonl").read_text().splitlines()
    large.rows(sorted(map(json.loads, rows), key=lambda row: "bad" in row["turns"][1]))
    for options, plugins in (MODES[1], ["randomly"]), (XDIST, []):
        forget_calls(large)
        run = large.run("--oloproof-seed=3", *options, plugins=plugins, apart=options is XDIST)
        assert (run.ret, decision(large), large.result["status"]) == (0, serial, "stopped_early")
        assert len(started(large)) < 150

    def session():
        return lambda text: "wrong" if "bad" in text else "right"

    result = oloproof.evaluate(
        system=session,
        dataset="cases.jsonl",
        evaluators=[GOOD],
        policy="release.yaml",
        seed=3,
        name="test_chat",
    )
    assert (result.gate.exit_code, result.metrics[0].n_observed) == (0, serial[1])


def test_choosing_the_cases_never_helps_an_early_pass(large):
    large.policy({"metric": "good", "min": 0.93}, stop_early=True)
    assert large.run("-k", "not 9", "--oloproof-seed=1").ret == 3
    assert decision(large)[2] >= 20


@pytest.mark.parametrize("mode", MODES)
def test_a_cap_and_a_resume_reach_the_same_stop_and_pay_for_nothing_twice(large, mode):
    large.run("--oloproof-seed=3")
    whole = decision(large)
    forget_calls(large)
    run = large.run("--oloproof-seed=3", "--oloproof-max-conversations=10", *mode)
    assert (run.ret, decision(large)[1:3], len(started(large))) == (3, (10, 0), 10)
    assert large.run("--oloproof-resume=latest", "--oloproof-seed=4").ret == 4
    assert large.run("--oloproof-resume=latest", *mode).ret == 0
    assert decision(large) == whole
    assert len(set(started(large))) == len(started(large))
    assert large.run(f"--oloproof-resume={large.result['run_id']}").ret == 4
    assert "cannot be a baseline" in large.run("--oloproof-baseline=latest").text


@pytest.mark.parametrize("mode", MODES)
def test_must_pass_cases_and_later_tests_still_run_after_an_early_stop(shop, mode):
    shop.rows(
        {"id": n, "turns": [f"hello {n}" + " bad" * (n == 99)], "metadata": {"must": n >= 97}}
        for n in range(100)
    )
    shop.suite(
        adapter="""
        @pytest.fixture(scope="module")
        def server():
            yield
            log("closed")
        @pytest.fixture
        def adapter(server):
            yield Bot()
        """
    )
    shop.write(
        "test_later.py", "def test_later():\n    assert 'closed' in open('calls.log').read()"
    )
    must = {"id": "must", "metric": "good", "where": {"must": True}, "max_failures": 0}
    shop.policy({"metric": "good", "min": 0.5}, must, stop_early=True)
    run = shop.run("--oloproof-seed=1", *mode)
    assert (run.ret, [state for state, *_ in shop.decisions]) == (1, ["PASS", "FAIL"])
    assert (shop.result["gate"]["blockers"], len(started(shop)) < 40) == ([], True)


COSTLY = """
@pytest.fixture
def adapter():
    usage = {{"input_tokens": 500_000, "output_tokens": 0, {more}}}
    return lambda text: {{"answer": Bot().ask(text), "usage": usage}}
"""


@pytest.mark.parametrize(
    ("mode", "flying"),
    [*zip(MODES, (1, 8), strict=True), pytest.param(XDIST, 6, marks=pytest.mark.processes)],
)
def test_a_cost_cap_overshoots_by_no_more_than_what_was_in_flight(shop, mode, flying):
    shop.cases(*["fine"] * 30)
    shop.suite(adapter=COSTLY.format(more="'model': 'Big-1'"))
    shop.write("oloproof.yaml", "prices: {Big-1: {input: 1, output: 4}}")
    run = shop.run("--oloproof-max-cost=4.5", *mode, apart=mode is XDIST)
    assert 5 <= len(started(shop)) < 5 + flying
    assert (run.ret, shop.counts()) == (3, (len(started(shop)), 30 - len(started(shop))))
    assert "cost cap of 4.5" in run.text
    assert shop.run("--oloproof-resume=latest").ret == 0
    assert (len(started(shop)), shop.result["costs"][0]["cost"]) == (30, 30)


def test_a_cap_without_a_policy_is_no_success(shop):
    run = shop.run("--oloproof-max-conversations=3", gate=False)
    assert (run.ret, len(started(shop)), "to go on" in run.text) == (2, 3, True)


def test_a_cap_on_a_cost_that_cannot_be_known_is_refused(shop):
    shop.suite(adapter=COSTLY.format(more="'model': 'other'"))
    run = shop.run("--oloproof-max-cost=5")
    assert (run.ret, len(started(shop)), '"other" has no price' in run.text) == (4, 1, True)
    judge = "model='m', provider='openai_compatible', base_url='http://127.0.0.1:9/v1'"
    shop.suite(f"[good, KnowledgeRetention({judge})]")
    assert (shop.run("--oloproof-max-cost=5").ret, len(started(shop))) == (4, 1)
    shop.write("oloproof.yaml", "prices:\n  m:\n    input: -1\n    output: 1")
    run = shop.run()
    assert (run.ret, "oloproof.yaml:3: a price is" in run.text) == (4, True)


def test_a_rule_that_cannot_pass_is_named_before_any_call(shop):
    shop.policy({"metric": "good", "min": 0.95})
    shop.suite(adapter="@pytest.fixture\ndef adapter():\n    print('CALLED')\n    return Bot()")
    text = shop.run("-s").text
    assert text.index("oloproof warning:") < text.index("CALLED")


UNSTEADY = """
@pytest.fixture
def world({obstacle}):
    log("world")
    yield []

@pytest.fixture{params}
def adapter(case, world, request):
    old = os.path.exists("old") or getattr(request, "param", "") == "baseline"
    def ask(text):
        world.append(text)
        if old or "hello" in text or len(world) != 2:
            return "right" if len(world) <= 2 else "wrong"
        log("ask", text)
        plays = open("calls.log").read().count(text)
        assert "crashes" not in text
        return "wrong" if "broken" in text or ("flaky" in text and plays < 3) else "right"
    return ask
"""


def unsteady(shop, *words, obstacle="", params=""):
    shop.cases(*words, *["fine"] * 6)
    adapter = UNSTEADY.format(obstacle=obstacle, params=params)
    shop.suite(adapter=adapter, marker="parallel_fixtures=['world']")
    shop.policy({"metric": "good", "max_regressions": 0})
    if not params:
        shop.write("old", "")
        shop.run("--oloproof-repeats=3", gate=False)
        (shop.path / "old").unlink()
        forget_calls(shop)
    return f"--oloproof-baseline={'baseline' if params else shop.result['run_id']}"


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        (MODES[0], {}),
        (MODES[1], {}),
        (MODES[1], {"obstacle": "monkeypatch"}),
        pytest.param(
            XDIST, {"params": "(params=['baseline', 'candidate'])"}, marks=pytest.mark.processes
        ),
    ],
)
def test_replays_tell_broken_from_flaky_and_change_no_metric(shop, mode, options):
    baseline = unsteady(shop, "broken", "flaky", "crashes", **options)
    run = shop.run(baseline, *mode, apart=mode is XDIST)
    (found,) = shop.result["gate"]["decisions"]
    assert (run.ret, found["reasons"]) == (1, ["regressions_exceed_limit"])
    assert (found["regressions"]["broke"], found["regressions"]["flaky"]) == (
        ["c00", "c02"],
        ["c01"],
    )
    asked = [shop.calls().count(text) for text in ("broken 0", "flaky 1", "crashes 2", "fine 3")]
    assert asked == [5, 3, 5, 1]
    metric = shop.metric(system="candidate" if "params" in options else "default")
    assert (metric["estimate"], metric["n_missing"]) == (6 / 8, 1)


def test_a_flaky_case_passes_only_by_its_replays_and_a_resume_buys_no_more(shop):
    baseline = unsteady(shop, "flaky")
    assert shop.run(baseline, "--oloproof-confirm=1").ret == 1
    resume = f"--oloproof-resume={shop.result['run_id']}"
    assert shop.run(baseline, "--oloproof-confirm=1", resume).ret == 1
    assert shop.calls().count("flaky 0") == 2
    forget_calls(shop)
    assert shop.run(baseline).ret == 0


@pytest.mark.processes
@pytest.mark.parametrize("mode", [*MODES, ["-n1"]])
def test_replays_have_the_sessions_fixtures_which_are_set_up_once(shop, mode):
    baseline = unsteady(shop, "flaky")
    shop.write(
        "conftest.py",
        """
        import pytest
        @pytest.fixture(scope="session", autouse=True)
        def server():
            print("server up", file=open("calls.log", "a"), flush=True)
            yield
            raise OSError("it would not stop")
        """,
    )
    run = shop.run(baseline, *mode)
    assert (shop.calls("server"), shop.decisions[0][0]) == (["up"], "PASS")
    assert (run.ret, "OSError: it would not stop" in run.text) == (1, True)


@pytest.mark.parametrize(
    ("fault", "option", "code"),
    [("time.sleep(60)", "--timeout=2", 1), ("request.addfinalizer(lambda: 1 / 0)", "-q", 1)],
)
def test_a_replay_is_held_to_what_a_planned_trial_is(shop, fault, option, code):
    shop.cases("fine")
    shop.run(gate=False)
    shop.suite(
        adapter=f"""
        @pytest.fixture
        def adapter(request):
            log("play")
            if open("calls.log").read().count("play") == 1:
                return str.upper
            {fault}
            return Bot()
        """
    )
    shop.policy({"metric": "good", "max_regressions": 0})
    run = shop.run(
        "--oloproof-baseline=latest", "--oloproof-confirm=1", option, plugins=["timeout"]
    )
    assert run.ret == code
    assert ("No replay of 1 case" if "sleep" in fault else "failed in its teardown") in run.text


def test_stopping_early_does_not_mix_one_suite_into_another(shop):
    other = "@pytest.mark.oloproof([{'turns': [f'other {n}']} for n in range(9)])"
    shop.suite(body=f"pass\n{other}\ndef test_other():\n    pass")
    shop.policy({"metric": "good", "min": 0.7}, stop_early=True)
    shop.run("--oloproof-seed=1")
    assert [text.startswith("other") for text in shop.calls()] == [False] * 24 + [True] * 9


def test_shards_confirm_and_their_merge_keeps_the_replays(shop, cli):  # noqa: F811
    baseline = unsteady(shop, "flaky", "flaky")
    for shard in "12":
        options = baseline, f"--oloproof-shard={shard}/2"
        assert shop.run(*options, gate=False).ret == 0
        cli(f"export latest --output shard{shard}")
    cli("merge shard1 shard2")
    assert (
        cli(f"gate latest --policy release.yaml --baseline {baseline.partition('=')[2]}").code == 0
    )


@pytest.mark.parametrize("mode", [MODES[0], pytest.param(XDIST, marks=pytest.mark.processes)])
def test_an_edited_reference_is_checked_against_the_baselines_stored_answer(shop, mode):
    def rows(wanted):
        return [
            {"id": n, "turns": [f"hello {n}"], "expected": {"answer": wanted}} for n in range(6)
        ]

    shop.suite("[Contains(criterion='good')]")
    shop.rows(rows("no"))
    shop.run(gate=False)
    shop.rows(rows("rig"))
    shop.policy({"metric": "good", "max_regressions": 0})
    run = shop.run("--oloproof-baseline=latest", *mode, apart=mode is XDIST)
    difference = shop.metric(of="differences")
    assert (run.ret, difference["estimate"], difference["n_observed"]) == (0, 0, 6)
    assert len(shop.calls()) == 12


def test_a_judges_error_on_the_baseline_is_tried_again(shop):
    judge = """
    def judge(request):
        assert not (os.path.exists("outage") and request.subject.output["answer"] == "right")
        return json.dumps({"rationale": "ok", "pass": True})
    """
    judged = "[ConversationJudge(criterion='j', rubric_text={!r}, provider=judge)]"
    shop.suite(judged.format("Old."), prelude=judge)
    shop.run(gate=False)
    baseline = f"--oloproof-baseline={shop.result['run_id']}"
    new = "@pytest.fixture\ndef adapter():\n    return str.upper"
    shop.suite(judged.format("New."), prelude=judge, adapter=new)
    shop.policy({"metric": "j", "max_regressions": 0}, require_validated_evaluators=False)
    shop.write("outage", "")
    assert "to judge 12 stored answers again" in shop.run(baseline).text
    (shop.path / "outage").unlink()
    assert shop.run(baseline, "--oloproof-resume=latest").ret == 0
    assert shop.metric("j", of="differences")["n_observed"] == 12


@pytest.mark.processes
def test_a_worker_that_dies_in_the_replays_leaves_a_run_to_resume(shop):
    baseline = unsteady(shop, "flaky")
    dying = "def pytest_runtest_setup(item):\n    assert seen.count(item) == 0 or os._exit(1)"
    shop.write("conftest.py", f"import os\nseen = []\n{dying}\n    seen.append(item)")
    run = shop.run(baseline, "-n1")
    assert (run.ret, shop.result["status"], "crashed in the" in run.text) == (2, "incomplete", True)


PAIRWISE = """
def prefer(request):
    log("judge")
    if os.path.exists("outage") and random.random() < 0.5:
        raise OSError("the judge is down")
    text = request.messages[1]["content"]
    key, schema = list(request.schema["properties"].items())[-1]
    is_second = text.index("right") > text.index("wrong")
    return json.dumps({"rationale": "r", key: schema["enum"][is_second]})

import random
random.seed(1)

@pytest.fixture(params=["baseline", "candidate"])
def adapter(request, case):
    better = (request.param == "candidate") == (case.id > "c02")
    return lambda text: "right" if better else "wrong"
"""


@pytest.mark.processes
def test_a_pairwise_judge_gives_the_same_under_xdist_and_after_a_resume(shop):
    shop.suite("[PairwiseJudge(criterion='p', rubric_text='r', provider=prefer)]", adapter=PAIRWISE)
    shop.policy({"metric": "p", "kind": "superiority"}, require_validated_evaluators=False)
    shop.run()
    serial = shop.metric("p", of="differences")
    assert serial["preferences"] == {"wins": 9, "ties": 0, "losses": 3, "order_mattered": 0}
    shop.run(*XDIST, apart=True)
    assert (shop.metric("p", of="differences"), len(shop.calls("judge"))) == (serial, 48)
    shop.write("outage", "")
    assert "again: pytest" in shop.run().text
    assert shop.metric("p", of="differences")["n_missing"]
    (shop.path / "outage").unlink()
    shop.run("--oloproof-resume=latest")
    assert shop.metric("p", of="differences") == serial


def test_a_comparison_in_the_sdk_interleaves_its_systems_and_resumes(shop):
    asked, stop_at = [], ["new 7"]

    def bot(version, answer):
        @oloproof.system(name="bot", version=version)
        def system(input):
            text = f"{version} {input['turns'][0][6:]}"
            if text in stop_at:
                raise KeyboardInterrupt
            asked.append(text)
            return answer

        return system

    options = {
        "candidate_system": bot("new", "right"),
        "baseline_system": bot("old", "wrong"),
        "dataset": "cases.jsonl",
        "evaluators": [GOOD],
        "policy": {"rules": [{"metric": "good", "kind": "superiority"}]},
        "concurrency": 1,
    }
    with pytest.raises(KeyboardInterrupt):
        oloproof.evaluate_comparison(**options)
    stop_at.clear()
    compared = oloproof.evaluate_comparison(**options, resume="latest")
    assert asked == [f"{version} {n}" for n in range(12) for version in ("old", "new")]
    assert (compared.comparison.gate.exit_code, compared.comparison.differences[0].estimate) == (
        0,
        1,
    )
    for result, answer in (compared.baseline, "wrong"), (compared.candidate, "right"):
        stored = shop.project.load(result.run.id)
        assert [(t.system, t.recording.output) for t in stored.trials] == [("bot", answer)] * 12
        assert stored.info.status == "complete"


def test_a_comparison_in_the_sdk_stops_early(shop):
    draw = random.Random(0).random
    compared = oloproof.evaluate_comparison(
        candidate_system=lambda: lambda text: "right",
        baseline_system=lambda: lambda text: "right" if draw() < 0.2 else "wrong",
        dataset=[{"turns": [str(n)]} for n in range(300)],
        evaluators=[GOOD],
        policy={"stop_early": True, "rules": [{"metric": "good", "kind": "superiority"}]},
        seed=1,
    )
    (difference,) = compared.comparison.differences
    assert (compared.comparison.gate.exit_code, difference.n_missing) == (0, 0)
    assert (difference.n_observed < 50, compared.baseline.metrics[0].n_missing) == (True, 0)


def test_a_replay_whose_judge_failed_is_judged_again_and_not_played_again(shop):
    judge = """
    def judge(request):
        log("judge")
        assert not (os.path.exists("outage") and open("calls.log").read().count("judge") > 1)
        return json.dumps({"rationale": "ok", "pass": request.subject.output["answer"] == "right"})
    @pytest.fixture
    def adapter():
        log("play")
        slips = os.path.exists("outage") and open("calls.log").read().count("play") == 1
        return lambda text: "wrong" if slips else "right"
    """
    shop.cases("fine")
    shop.suite("[ConversationJudge(criterion='j', rubric_text='r', provider=judge)]", adapter=judge)
    shop.policy({"metric": "j", "max_regressions": 0}, require_validated_evaluators=False)
    shop.run(gate=False)
    options = f"--oloproof-baseline={shop.result['run_id']}", "--oloproof-confirm=1"
    forget_calls(shop)
    shop.write("outage", "")
    assert shop.run(*options, "--oloproof-no-cache").ret != 0
    (shop.path / "outage").unlink()
    assert (shop.run(*options, "--oloproof-resume=latest").ret, len(shop.calls("play"))) == (0, 2)


@pytest.mark.parametrize("mode", [*MODES, pytest.param(["-n1"], marks=pytest.mark.processes)])
def test_shrinking_that_reached_a_cap_is_resumed_without_paying_twice(shop, mode):
    shop.rows([{"turns": ["hello", "a", "b", "c", "bad"], "expected": {"answer": "right"}}])
    shop.suite(adapter="@pytest.fixture\ndef adapter():\n    log('play')\n    return Bot()")
    options = "--oloproof-shrink=1", *mode
    shop.run(*options)
    whole = shop.result["shrunk"], len(shop.calls("play"))
    forget_calls(shop)
    assert "resume the run" in shop.run(*options, "--oloproof-max-conversations=3").text
    assert "resume the run" not in shop.run(*options, "--oloproof-resume=latest").text
    assert (shop.result["shrunk"], len(shop.calls("play"))) == whole
    assert whole[0]
