"""A run spread over xdist's workers or over shards gives what one process does."""

import collections
import contextlib
import json
import shutil
import subprocess
import sys

import pytest
from commands import cli  # noqa: F401

SYSTEMS = """
@pytest.fixture(params=["baseline", "candidate"])
def adapter():
    return Bot()
"""


@pytest.fixture
def mixed(shop):
    words = ["fine", "bad", "fine", "raise"] * 5
    shop.rows({"id": n, "turns": [f"{w} {n}"], "group_id": n // 3} for n, w in enumerate(words))
    shop.suite(adapter=SYSTEMS)
    return shop


@pytest.mark.processes
@pytest.mark.parametrize(
    "options", [[], ["--oloproof-concurrency=3"], ["--oloproof-concurrency=3", "--dist=loadfile"]]
)
def test_xdist_gives_the_serial_result_and_runs_nothing_twice(mixed, options):
    code, numbers = mixed.run().ret, mixed.numbers
    (mixed.path / "calls.log").unlink()
    run = mixed.run("-n2", "-x", *options, apart=True)
    assert (run.ret, mixed.numbers) == (code, numbers)
    assert set(collections.Counter(mixed.calls()).values()) == {2}
    assert run.outlines[-1].startswith("oloproof gate")
    assert ("ran serially" in run.text) == ("--dist=loadfile" in options)


@pytest.mark.processes
def test_workers_and_concurrency_multiply(shop):
    shop.suite(
        adapter="""
        def ask(text):
            log("waiting", text)
            deadline = time.monotonic() + 30
            while open("calls.log").read().count("hello") < 12 and time.monotonic() < deadline:
                time.sleep(0.02)
            return "right" if time.monotonic() < deadline else "wrong"

        @pytest.fixture
        def adapter():
            return ask
        """
    )
    shop.run("-n2", "--oloproof-concurrency=6", apart=True).assert_outcomes(passed=12)


@pytest.mark.processes
def test_with_no_option_the_controller_still_learns_of_the_suite(shop):
    shop.write("sub/conftest.py", "def pytest_oloproof_result(): pass")
    run = shop.pytester.runpytest_subprocess("-n2", "-pno:hypothesispytest")
    run.stdout.fnmatch_lines(
        ["  good*1.000*12 observed*", '*not called in plugin "sub/conftest.py"*']
    )


@pytest.mark.processes
@pytest.mark.parametrize("width", [1, 3])
def test_a_dead_worker_is_both_missing_and_a_failure(shop, width):
    shop.cases("fine", "fine", "crash", *["fine"] * 40)
    run = shop.run("-n2", f"--oloproof-concurrency={width}", apart=True)
    assert run.ret == 1
    assert shop.counts()[1] >= 1
    assert set(collections.Counter(shop.calls()).values()) == {1}
    assert shop.result["gate"]["blockers"][0] == "1 ordinary test failure"


@pytest.mark.processes
def test_selection_under_xdist_leaves_the_rest_missing(shop):
    assert shop.run("-n2", "-k", "c00 or c01", apart=True).ret == 3
    assert shop.counts() == (2, 10)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("fault", "code"), [("dataset", 2), ("import", 2), ("policy", 4), ("contract", 2)]
)
def test_errors_keep_their_exit_codes_under_xdist(shop, fault, code):
    if fault == "dataset":
        shop.write("cases.jsonl", "{")
    elif fault == "import":
        shop.write("test_chat.py", "import nothing_like_this")
    elif fault == "policy":
        shop.policy({"metric": "god", "min": 0.5})
    else:
        shop.cases("contract", *["sleep 0.5"] * 60)
    run = shop.run("-n2", apart=True)
    assert run.ret == code
    assert "INTERNALERROR" not in run.text
    assert len(shop.calls()) <= (20 if fault == "contract" else 0)


SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = model = get_execmodel("main_thread_only")
listening = socketserver.bind_and_listen("127.0.0.1:0", model)
print("port", listening.getsockname()[1], flush=True)
socketserver.startserver(listening, loop=False)
"""


@contextlib.contextmanager
def socket_worker(folder):
    process = subprocess.Popen(
        [sys.executable, "-c", SERVER], cwd=folder, stdout=subprocess.PIPE, text=True
    )
    try:
        port = next(line for line in process.stdout if line.startswith("port")).split()[1]
        yield f"--tx=socket=127.0.0.1:{port}//chdir={folder}"
    finally:
        process.kill()
        process.communicate()


@pytest.mark.processes
def test_socket_workers_need_no_shared_folder(mixed, tmp_path):
    code, numbers = mixed.run().ret, mixed.numbers
    (mixed.path / "calls.log").unlink()
    folders = [tmp_path / "one", tmp_path / "two"]
    for folder in folders:
        shutil.copytree(
            mixed.path,
            folder,
            ignore=shutil.ignore_patterns(".*", "__*", "release.yaml", "result.json"),
        )
    with socket_worker(folders[0]) as first, socket_worker(folders[1]) as second:
        command = [
            sys.executable,
            "-m",
            "pytest",
            "--dist=load",
            first,
            second,
            "--oloproof-concurrency=3",
        ]
        run = mixed.pytester.run(*command, *mixed.arguments([], True, ()), timeout=120)
    assert (run.ret, mixed.numbers) == (code, numbers)
    assert mixed.calls() == []
    assert [len((folder / "calls.log").read_text().splitlines()) for folder in folders] == [20, 20]
    assert not any((folder / ".oloproof").exists() for folder in folders)


def export_shard(shop, cli, index, of):  # noqa: F811
    assert (shop.run(f"--oloproof-shard={index}/{of}", gate=False).ret, shop.result["gate"]) == (
        0,
        None,
    )
    cli(f"export latest --output shard{index}")


def test_shards_keep_clusters_and_pairs_whole_and_merge_to_the_whole_run(mixed, cli):  # noqa: F811
    def bounds(result):
        figures = result["metrics"] + result["differences"]
        return [(one["lower"], one["upper"], one["n_missing"]) for one in figures]

    def gated(shards):
        cli(f"merge {shards}")
        return json.loads(cli("gate latest --policy release.yaml --json").out)

    mixed.run()
    whole, groups = mixed.result, []
    for index in (1, 2, 3):
        export_shard(mixed, cli, index, 3)
        groups += {int(t.case_id) // 3 for t in mixed.project.resolve("latest").run.trials}
    assert sorted(groups) == list(range(7))
    assert bounds(gated("shard1 shard2 shard3")) == bounds(whole)
    short = gated("shard2 shard3")
    assert short["metrics"][0]["n_missing"] > whole["metrics"][0]["n_missing"]
    assert "shard 1/3 is absent" in short["warnings"][0]
    assert "shard 2/3 is repeated" in cli("merge shard1 shard2 shard2").err


@pytest.mark.parametrize("changed", ["dataset", "test_chat.py"])
def test_shards_of_other_cases_or_other_code_are_not_merged(shop, cli, changed):  # noqa: F811
    export_shard(shop, cli, 1, 2)
    if changed == "dataset":
        shop.cases("other", "other")
    else:
        shop.suite(prelude="Bot.ask = lambda self, text: 'right'")
    export_shard(shop, cli, 2, 2)
    merged = cli("merge shard1 shard2")
    assert (merged.code, changed in merged.err) == (4, True)


# The environment changes the run here, so that no file tells of it.
BY_ENVIRONMENT = """
@pytest.fixture(params=[os.environ.get("SYSTEM", "a")])
def adapter():
    bot = Bot()
    bot.version = os.environ.get("VERSION", "1")
    return bot
"""


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("VERSION", 'different versions of system "a"'),
        ("SYSTEM", "were a and are now b"),
        ("CRITERION", 'the evaluators of suite "test_chat" changed (a, b)'),
        ("SUITE", "the suites were test_chat and are now b"),
        ("USER_SAYS", "the simulated user"),
    ],
)
def test_shards_of_another_plan_are_not_merged(shop, cli, monkeypatch, variable, message):  # noqa: F811
    shop.suite(
        "[Contains(criterion=os.environ.get('CRITERION', 'a'), text='right')]",
        marker="name=os.environ.get('SUITE'), user=saying(os.environ.get('USER_SAYS'))",
        prelude="def saying(text): return text and (lambda view: None)",
        adapter=BY_ENVIRONMENT,
    )
    export_shard(shop, cli, 1, 2)
    monkeypatch.setenv(variable, "b")
    export_shard(shop, cli, 2, 2)
    merged = cli("merge shard1 shard2")
    assert (merged.code, message in merged.err) == (4, True)


def test_only_shards_of_one_matrix_and_one_commit_are_merged(shop, cli):  # noqa: F811
    def commit():
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run([*git, "init", "-q"], check=True)
        subprocess.run([*git, "commit", "-qm", "x", "--allow-empty"], check=True)

    commit()
    export_shard(shop, cli, 1, 2)
    export_shard(shop, cli, 3, 3)
    assert "one of 3 shards" in cli("merge shard1 shard3").err
    shop.run()
    assert "is a whole run" in cli("merge shard1 latest").err
    commit()
    export_shard(shop, cli, 2, 2)
    assert "different commits" in cli("merge shard1 shard2").err


def test_a_shard_is_resumed_only_as_that_shard(shop):
    shop.run("--oloproof-shard=1/2", "--oloproof-max-conversations=1", gate=False)
    run = shop.run("--oloproof-resume=latest")
    assert (run.ret, "it was shard 1/2" in run.text) == (4, True)


@pytest.mark.processes
def test_workers_must_share_out_one_plan(shop):
    each = shop.run("--dist=each", "--tx=popen", apart=True)
    assert (each.ret, "every case on every worker" in each.text) == (4, True)
    shop.suite("[Contains(criterion='good', text=os.environ['PYTEST_XDIST_WORKER'])]")
    run = shop.run("-n2", apart=True)
    assert (run.ret, "differs from the first" in run.text, shop.calls()) == (2, True, [])


@pytest.mark.processes
def test_a_worker_without_the_plugin_is_refused(shop, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--oloproof-policy=release.yaml")
    worker = "--tx=popen//env:PYTEST_ADDOPTS=-pno:oloproof"
    run = shop.pytester.runpytest_subprocess("--dist=load", worker)
    assert (run.ret, "gw0 does not have pytest-oloproof" in run.stderr.str()) == (4, True)


def test_a_shard_refuses_a_policy_and_says_how_to_gate(shop):
    run = shop.run("--oloproof-shard=1/2")
    assert (run.ret, shop.calls(), "oloproof merge" in run.text) == (4, [], True)
