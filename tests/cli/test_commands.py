import json
import re
from pathlib import Path

import attrs
import pytest
from staged import INFO, JUDGE, SPEC, arm_of

from oloproof.model.run import Run
from oloproof.store.runs import RunStore

TWO_SYSTEMS = """
@pytest.fixture(params=["baseline", "candidate"])
def adapter(request):
    return Bot() if request.param == "baseline" else lambda text: "right"
"""


def test_the_gate_on_a_stored_run_is_pytests_and_calls_nothing(shop, cli):
    shop.cases(*["fine"] * 9, "bad", "raise", "handoff")
    ran, calls = shop.run(), shop.calls()
    done = cli("gate latest --policy release.yaml --json")
    assert (done.code, done.data) == (ran.ret, shop.result)
    assert done.code == 3
    last = cli("gate latest --policy release.yaml").out.splitlines()[-1]
    assert last == ran.outlines[-1]
    assert shop.calls() == calls


def test_an_ordinary_failure_blocks_the_stored_run_and_its_bundle_too(shop, cli):
    shop.write("test_other.py", "def test_other(): assert False")
    assert shop.run().ret == 1
    assert cli("export latest --output bundle --suite test_chat").code == 0
    for reference in "latest", "bundle", "bundle/run.json":
        assert cli(f"gate {reference} --policy release.yaml").code == 1


def test_latest_passes_over_a_partial_run_and_says_so(shop, cli):
    shop.run()
    full = shop.result["run_id"]
    shop.run("-k", "c01", gate=False)
    listed = cli("runs --json").data
    assert [(run["status"], run["answered"], run["planned"]) for run in listed] == [
        ("partial", 1, 12),
        ("complete", 12, 12),
    ]
    assert full in cli("runs").out
    assert "and 1 older" in cli("runs --limit 1").out
    done = cli("inspect latest --json")
    assert (done.data["run_id"], "passed over 1 newer partial run" in done.err) == (full, True)
    assert cli(f"gate {listed[0]['id'][:10]} --policy release.yaml").code == 3
    assert "11 did not run" in cli(f"inspect {listed[0]['id']} --failures").out


def test_a_latest_that_passed_over_a_newer_run_releases_nothing(shop, cli):
    shop.run()
    older = shop.result["run_id"]
    shop.run()
    full = shop.result["run_id"]
    shop.run("-k", "c01", gate=False)
    for command in "gate latest", f"compare latest {older}":
        done = cli(f"{command} --policy release.yaml --markdown r.md")
        *summary, last = done.out.splitlines()
        assert (done.code, "passed over" in "".join(summary)) == (4, True)
        assert last.startswith("oloproof gate: BLOCK (exit 4)")
        assert last.endswith(f"name the run by its id: {full}")
        assert "BLOCK" in Path("r.md").read_text()
    refused = cli("export latest --output bundle")
    assert (refused.code, full in refused.err, Path("bundle").exists()) == (4, True, False)
    itself = cli(f"compare {full} latest --policy release.yaml")
    assert (itself.code, "with itself" in itself.err) == (4, True)


def test_inspect_shows_whole_transcripts_as_text(shop, cli):
    shop.cases("fine", "bad \x1b[2J", "raise")
    shop.run()
    failures = cli("inspect latest --failures").out
    assert "=== c00" not in failures
    for text in "hello 1", "bad \\x1b[2J 1", "wrong", "FAIL", "the backend is down", "2 of 3":
        assert text in failures
    assert "fine 0" in cli("inspect latest --case c00").out
    assert "1 missing" in cli("inspect latest").out
    (line,) = cli("inspect latest --case c01 --json").data["cases"]
    assert [t["answer"] for t in line["artifacts"]["conversation/v1"]["turns"]] == [
        "right",
        "wrong",
    ]
    unknown = cli("inspect latest --case c1")
    assert (unknown.code, 'did you mean "c01"' in unknown.err) == (4, True)


def test_systems_of_one_run_are_compared_exported_and_used_as_baselines(shop, cli):
    shop.cases(*["bad"] * 12)
    shop.suite(adapter=TWO_SYSTEMS)
    shop.policy({"metric": "good", "kind": "superiority"})
    assert shop.run().ret == 0
    candidate = f"{shop.result['run_id']}:candidate"
    assert cli("export latest:baseline --output old").code == 0
    lines = [json.loads(line) for line in Path("old/cases.jsonl").read_text().splitlines()]
    assert [line["system"] for line in lines] == ["baseline"] * 12
    for command, code in {
        "gate latest": 0,
        "gate latest --baseline candidate": 1,
        "gate latest:candidate --baseline baseline": 0,
        "compare latest:candidate old": 0,
        f"compare old {candidate}": 1,
        "gate old": 4,
    }.items():
        assert cli(f"{command} --policy release.yaml").code == code, command
    assert "got worse (12): c00 (good)" in cli(f"compare old {candidate} --policy release.yaml").out


def test_a_comparison_with_no_comparison_rule_says_so(shop, cli):
    shop.run()
    shop.run()
    assert "no comparison rule" in cli("compare latest latest~1 --policy release.yaml").err


def test_plan_gives_the_cases_that_would_settle_a_rule(shop, cli):
    shop.policy({"id": "high", "metric": "good", "min": 0.9}, {"metric": "good", "min": 0.5})
    shop.run()
    (undecided,) = cli("plan latest --policy release.yaml --json").data["undecided"]
    assert (undecided["rule_id"], undecided["more_cases"]) == ("high", 24)  # 0.025^(1/36) > 0.9
    done = cli("plan latest --policy release.yaml")
    assert (done.code, "about 24 more cases" in done.out) == (0, True)


def test_shards_merge_into_the_whole_run(shop, cli):
    shop.run()
    whole = shop.result["metrics"]
    for n in 1, 2, 3:
        shop.run(f"--oloproof-shard={n}/3", gate=False)
        cli(f"export {shop.result['run_id']} --output s{n}")
    assert cli("merge s3 s1 s2 --output all").code == 0
    for reference in "latest", "all":
        done = cli(f"gate {reference} --policy release.yaml --json")
        assert (done.code, done.data["metrics"]) == (0, whole)
    assert "shard 3/3 is absent" in cli("merge s1 s2").err
    assert cli("gate latest --policy release.yaml").code == 3
    assert cli("gate s1 --policy release.yaml").code == 3
    repeated = cli("merge s1 s2 s1")
    assert (repeated.code, "repeated" in repeated.err) == (4, True)


def test_a_gate_that_cannot_decide_leaves_no_old_report(shop, cli):
    shop.run()
    reports = "--html r.html --markdown r.md"
    assert cli(f"gate latest --policy release.yaml {reports}").code == 0
    allowed = Path("r.md").read_text()
    assert "ALLOW" in allowed
    assert cli(f"gate latest --policy absent.yaml {reports}").code == 4
    assert not list(Path().glob("r.*"))
    Path("r.md").write_text(allowed)
    shop.write("oloproof.yaml", "redact: [emails]")
    assert cli(f"gate latest --store .oloproof --policy release.yaml {reports}").code == 4
    assert not list(Path().glob("r.*"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "Usage"),
        ("gait", "No such command"),
        ("gate latest", "--policy"),
        ("gate latest --policy release.yaml", "run pytest first"),
        ("inspect run_f00", "oloproof runs"),
        ("report latest --output cases.jsonl", ".html"),
        ("report latest --output report.txt", "end the name in .html, .md or .json"),
        ("init --example other", "conversation"),
        ("evaluators validate polite --by me", 'no judge "polite"'),
    ],
)
def test_a_bad_command_exits_4_and_creates_no_store(shop, cli, command, message):
    done = cli(command)
    assert (done.code, message in done.err, done.out) == (4, True, "")
    assert not Path(".oloproof").exists()


def test_init_writes_a_project_that_passes_and_never_overwrites(shop, cli):
    assert cli("init fresh").code == 0
    done = shop.run("fresh", "--oloproof-policy=fresh/release.yaml", gate=False, apart=True)
    assert done.outlines[-1].startswith("oloproof gate: ALLOW")
    before = sorted(Path().iterdir())
    refused = cli("init")
    assert (refused.code, "release.yaml" in refused.err) == (4, True)
    assert sorted(Path().iterdir()) == before


def test_init_leaves_a_projects_own_pytest_settings_in_charge(shop, cli):
    shop.write("app/pyproject.toml", "")
    cli("init app")
    assert not Path("app/pytest.ini").exists()


def test_dataset_says_what_it_found_and_converts_it(shop, cli):
    rows = "a,hi,hello\na,more,\nb,hi,hey\nc,hi,yo\n"
    shop.write("log.csv", f"conversation_id,user,assistant\n{rows}")
    found = cli("dataset log.csv --json --output out.jsonl").data
    wanted = {"conversations": 3, "turns": 4, "clusters": 3, "duplicates": 1, "incomplete": 1}
    assert {key: found[key] for key in wanted} == wanted
    assert {**cli("dataset out.jsonl --json").data, "formats": found["formats"]} == found
    assert "3 conversations, 4 turns, 3 clusters, 1 duplicate" in cli("dataset log.csv").out
    assert cli("dataset log.csv --session b --json").data["conversations"] == 1
    assert cli("dataset log.csv --output cases.jsonl").code == 4
    shop.write("odd.jsonl", '{"foo": 1}')
    assert cli("dataset odd.jsonl").code == 2


def test_every_command_copes_with_a_run_that_died_in_collection(shop, cli):
    shop.run()
    whole = shop.result["run_id"]
    shop.write("test_chat.py", "import nowhere")
    shop.run()
    assert "incomplete, not collected" in cli("runs").out
    died = shop.project.resolve("latest").run.id
    for command, code in {
        "gate latest --policy release.yaml --html r.html --markdown r.md": 2,
        f"compare latest {whole} --policy release.yaml": 2,
        f"compare {whole} {died} --policy release.yaml": 4,
        "plan latest --policy release.yaml": 0,
        "report latest --output r.json": 0,
        "inspect latest": 0,
        "failures latest": 0,
        "coverage latest": 4,
        "export latest --output bundle": 0,
        "gate bundle --policy release.yaml": 2,
        "pin latest --case c00 --to kept.jsonl": 4,
        "dataset latest": 2,
        "merge bundle": 4,
    }.items():
        done = cli(command)
        assert done.code == code, (command, done.err)
        said = done.out + done.err
        assert any(word in said for word in ("collect", "before it had any case")), (command, said)
    assert cli("history").code == cli("inspect latest --json").code == 0


def test_the_parts_of_a_run_keep_its_replays_and_pairwise_verdicts(shop, cli):
    adapter = """
    answers = iter(["wrong", "right"])

    @pytest.fixture(params=["baseline", "candidate"])
    def adapter(request):
        flaky = request.param == "candidate"
        return lambda text: next(answers) if flaky and text == "fine 0" else "right"
    """
    tie = """lambda _: '{"value": "tie"}'"""
    judge = f"PairwiseJudge(criterion='nicer', rubric_text='r', provider={tie})"
    shop.cases("fine", "fine")
    shop.suite(f"[good, {judge}]", adapter=adapter)
    shop.policy({"metric": "good", "max_regressions": 0})
    assert shop.run().ret == 0
    cli("export latest --suite test_chat --output both")
    assert re.search("nicer: tie.*\nplayed again: passed\n", cli("inspect both --case c00").out)
    cli("export latest:baseline --output old")
    cli("export latest:candidate --output new")
    for command in "gate both", "compare new old":
        data = cli(f"{command} --policy release.yaml --json").data
        assert data["gate"]["decisions"][0]["regressions"]["flaky"] == ["c00"]
        assert [m["n_observed"] for m in data["differences"] if m["preferences"]] == [2]


def test_a_case_that_two_suites_shrank_is_shown_and_pinned_by_the_printed_commands(shop, cli):
    other = '@pytest.mark.oloproof("cases.jsonl", evaluators=[good])\ndef test_other(): pass'
    shop.rows([{"id": "c00", "turns": ["bad 1", "bad 2"]}])
    shop.suite(prelude=other)
    shop.run("--oloproof-shrink=2", gate=False)
    shown = cli("inspect latest --case c00").out
    assert len(re.findall(r"shrunk: c00 still fails good.*\n  turn \d: bad", shown)) == 2
    commands = re.findall("keep it: oloproof (.*) FILE", cli("failures latest").out)
    assert [cli(f"{command} kept.jsonl --force").code for command in commands] == [0, 0]


@pytest.mark.parametrize("command", ["init", "history", "runs --store", "history --html"])
def test_a_path_that_the_system_refuses_is_an_error_and_no_traceback(shop, cli, command):
    done = cli(f"{command} {'x' * 300}")
    assert done.code in (2, 4)
    assert "too long" in done.err


@pytest.mark.parametrize(
    "name", ["pyproject.toml", "CASES.JSONL", "old/run.json", ".oloproof/runs.sqlite"]
)
def test_a_report_never_takes_the_place_of_what_a_run_needs(shop, cli, name):
    shop.write("old/cases.jsonl", "")
    shop.write(name, "precious")
    done = cli(f"gate latest --policy release.yaml --html {name}")
    assert (done.code, Path(name).read_text()) == (4, "precious")


@pytest.mark.parametrize(
    ("content", "is_kept"),
    [
        ({"version": 1, "rules": [{"metric": "good", "min": 0.5}]}, True),
        ([{"turns": ["Hi"]}], True),
        ({"schema": "oloproof.validation/v1"}, True),
        ({"schema": "oloproof.result/v1", "rules": "added by a later step"}, False),
        ({}, True),
    ],
)
def test_a_json_report_replaces_a_report_and_nothing_else(shop, cli, content, is_kept):
    shop.run()
    shop.write("mine.json", json.dumps(content))
    assert cli("report latest --output mine.json").code == (4 if is_kept else 0)
    assert (json.loads(Path("mine.json").read_text()) == content) is is_kept


def test_a_conversation_that_an_evaluator_never_saw_is_not_shown_as_passing(shop, cli):
    arm = arm_of("P")
    suite = attrs.evolve(arm.suite, evaluators=(SPEC, attrs.evolve(JUDGE, criterion="kind")))
    with RunStore(Path(".oloproof")) as store:
        store.create(Run(info=INFO, suites=(suite,), trials=tuple(arm.trials.values())))
    shown = cli("inspect latest --failures").out
    assert "1 of 1 conversation failed or left a value missing" in shown
    assert "kind: was not evaluated" in shown
    assert cli("failures latest").out == "1 conversation not fully evaluated\n"
    cli("report latest --output r.html")
    assert '"id":"c0","tags":["missing"]' in Path("r.html").read_text("utf-8")


def test_a_models_settings_are_named_as_options(shop, cli, monkeypatch):
    monkeypatch.delenv("OLOPROOF_JUDGE_BASE_URL", raising=False)
    shop.write("policy.md", "Never refund more than 100 dollars.")
    refused = cli("generate --from policy.md --model openai_compatible:/m -n 1 --out new.jsonl")
    assert (refused.code, "needs --base-url" in refused.err) == (4, True)


def test_the_help_lists_every_command(cli):
    shown = cli("--help").out
    assert re.findall(r"^  ([a-z]+)  +[A-Z]", shown, re.MULTILINE) == [
        *("init", "dataset", "generate", "pin"),
        *("runs", "inspect", "failures", "coverage", "history", "report"),
        *("gate", "compare", "plan", "review", "labels", "evaluators", "export", "merge"),
    ]


@pytest.mark.parametrize("command", ["gate", "report", "runs"])
def test_the_short_option_for_help_works(cli, command):
    assert cli(f"{command} -h").out.startswith(f"Usage: oloproof {command}")
