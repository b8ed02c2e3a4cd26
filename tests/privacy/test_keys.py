"""API keys reach no output and no store, however the text that holds them is cut or escaped."""

import json
import random
import string
from pathlib import Path
from urllib.parse import quote

import pytest

import oloproof
from oloproof.evaluators import ExactMatch, Verdict, evaluator
from oloproof.privacy import mask_keys

KEY = "sk-test-Q7mZ2xV9bN4cL8kJ3hG6fD1sA5pO0iUyTrEwXq"


def pieces_in(text):
    return [KEY[n : n + 10] for n in range(len(KEY) - 9) if KEY[n : n + 10] in text]


def everything_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".py"]
    return "".join(path.read_bytes().decode(errors="replace") for path in files)


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)


def test_any_piece_of_any_key_is_masked_wherever_it_stands(monkeypatch):
    rng = random.Random(0)
    for _ in range(20):
        key = "".join(rng.choices(string.ascii_letters + string.digits + '/+"', k=48))
        monkeypatch.setenv("OTHER_TOKEN", key)
        for _ in range(20):
            start = rng.randrange(32)
            piece = key[start : start + rng.randint(16, 48)]
            before = "~" * rng.randrange(9)
            assert mask_keys(f"{before}{piece}~") == f"{before}[OTHER_TOKEN]~"
        assert mask_keys(json.dumps(key)) == '"[OTHER_TOKEN]"'
        assert mask_keys(quote(key, safe="")) == "[OTHER_TOKEN]"


def test_words_and_paths_that_a_key_shares_are_left_alone(monkeypatch, tmp_path):
    (tmp_path / "account1.json").touch()
    monkeypatch.setenv("APP_SECRET", "insecure-development-signing-phrase")
    monkeypatch.setenv("CLOUD_CREDENTIALS", str(tmp_path / "account1.json"))
    monkeypatch.setenv("DATABASE_URL", "postgres://shop:marmalade@db.invalid/shop")
    text = f"Keys begin with sk-test- in development, marmalade: {tmp_path / 'account2.py'}"
    assert mask_keys(text) == text


def test_the_password_of_a_url_is_a_key(monkeypatch):
    monkeypatch.setenv("CACHE_URL", "redis://:tr0ub4dor%26three@cache.invalid:6379")
    assert mask_keys("bad password tr0ub4dor&three") == "bad password [password]"
    assert mask_keys("amqp://ann:p@ss@host/x") == "amqp://ann:[password]@host/x"
    harmless = "http://host:8000?to=ann@example.com postgres://user:password@host"
    assert mask_keys(harmless) == harmless


def test_a_key_that_a_check_cut_is_in_no_report_and_not_in_the_store(cli, project):
    @evaluator(criterion="own")
    def own(subject):
        return Verdict(False, rationale=subject.output["answer"][-30:-15])

    result = oloproof.evaluate(
        system=lambda: lambda text: f"{'x' * 153} {KEY} was refused.",
        dataset=[{"id": "a", "turns": ["Hi"], "expected": {"answer": "Hello"}}],
        evaluators=[ExactMatch(criterion="ok"), own],
    )
    for ending in "html", "md", "json":
        assert cli(f"report latest --output r.{ending}").code == 0
    cli("export latest --output bundle")
    assert "[SHOP_API_KEY]" in str(result)
    assert not pieces_in(str(result) + cli("inspect latest").out + everything_in(project))


@pytest.mark.parametrize("field", ["id", "group_id"])
def test_a_key_in_an_id_is_refused(project, field):
    rows = [{"turns": ["Hi"], field: f"user-{KEY}"}]
    with pytest.raises(oloproof.OloproofError, match=r"holds a key.*user-\[SHOP_API_KEY\]"):
        oloproof.evaluate(
            system=lambda: str.upper, dataset=rows, evaluators=[ExactMatch(criterion="ok")]
        )


def test_a_key_in_a_row_is_not_shown(cli, project):
    rows = [{"id": "a", "turns": ["Hi"], "metadata": {"token": KEY}}]
    result = oloproof.evaluate(
        system=lambda: str.upper, dataset=rows, evaluators=[ExactMatch(criterion="ok")]
    )
    cli("report latest --output r.html")
    shown = [cli("inspect latest --json").out, Path("r.html").read_text("utf-8")]
    for text in *shown, result.to_pandas().to_csv():
        assert "[SHOP_API_KEY]" in text
        assert not pieces_in(text)


@pytest.mark.parametrize("field", ["metadata", "expected", "turns"])
def test_a_key_in_a_row_is_played_and_neither_stored_nor_exported(shop, cli, field):
    own = {"metadata": {"token": KEY}, "expected": {"token": KEY}, "turns": [KEY]}
    shop.rows({"id": n, "turns": [f"hi {n}"], field: own[field]} for n in range(8))
    prelude = """
    @evaluator("own", transcript_only=True)
    def own(subject):
        return os.environ["SHOP_API_KEY"] in repr(subject) and "BAD" not in subject.output["answer"]
    """
    adapter = "@pytest.fixture\ndef adapter():\n    return lambda text: os.getenv('SAY', 'ok')"
    shop.suite("[own]", prelude=prelude, adapter=adapter)
    assert shop.run("--oloproof-max-conversations=4", gate=False).ret == 2
    assert shop.run("--oloproof-resume=latest", gate=False).ret == 0
    assert cli("export latest --output bundle").code == 0
    shop.policy({"metric": "own", "max_regressions": 0})
    assert shop.run("--oloproof-baseline=bundle").ret == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAY", "BAD")
        assert shop.run("--oloproof-baseline=bundle").ret == 1
    for folder in ".oloproof", "bundle":
        assert not pieces_in(everything_in(shop.path / folder))


def test_a_key_that_pytest_cut_in_a_failed_assert_is_masked(shop):
    shop.cases("fine")
    shop.suite(
        adapter="""
        @pytest.fixture
        def adapter():
            return lambda text: "right " * 18 + os.environ["SHOP_API_KEY"] + " " + "so " * 90
        """,
        body="assert conversation.turns[0].answer.isdigit()",
    )
    ran = shop.run("--junitxml=junit.xml", gate=False)
    assert ran.ret == 1
    assert "[SHOP_API_KEY]..." in ran.text
    assert not pieces_in(ran.text + everything_in(shop.path))
