"""Keys and control characters in what pytest prints and writes of a conversation."""

import pytest
from commands import cli  # noqa: F401


def test_users_text_cannot_drive_the_terminal(shop):
    shop.rows([{"id": "a\x1b[2J", "turns": ["bad \x1b[31m\noloproof gate: ALLOW \ud800"]}])
    shop.suite(adapter="@pytest.fixture\ndef adapter():\n    return str.strip")
    run = shop.run(gate=False)
    assert run.ret == 1
    assert "\x1b" not in run.text
    assert not any(line.startswith("oloproof gate") for line in run.outlines)


def test_secrets_in_exceptions_reach_neither_the_output_nor_the_store(shop, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-very-secret-1")
    shop.suite(
        adapter="@pytest.fixture\ndef adapter():\n    raise OSError(os.environ['SHOP_API_KEY'])"
    )
    text = shop.run(gate=False).text
    assert "[SHOP_API_KEY]" in text
    stored = b"".join(path.read_bytes() for path in (shop.path / ".oloproof").iterdir())
    assert b"sk-very-secret-1" not in stored + text.encode()


def test_an_item_that_a_plugin_renames_is_masked(shop, monkeypatch):
    """Up to 3.8, xdist does so under `--dist=loadgroup`."""
    monkeypatch.setenv("SHOP_API_KEY", "sk-very-secret-1")
    renaming = """
    def pytest_itemcollected(item):
        item._nodeid = f"{item.nodeid}@group"
        if hasattr(item, "_id"):
            item._id = item.parent.id.child(f"{item.name}@group")
    """
    shop.write("conftest.py", renaming)
    shop.cases("fine")
    shop.suite(body="print(os.environ['SHOP_API_KEY']); assert False")
    text = shop.run(gate=False).text
    assert ("[SHOP_API_KEY]" in text, "sk-very-secret-1" in text) == (True, False)


LEAKY = """
import warnings
@pytest.fixture
def adapter(case):
    def ask(text):
        print(os.environ["AZURE_KEY"])
        warnings.warn(os.environ["AZURE_KEY"])
        if "raise" in text:
            raise RuntimeError("x" * 90 + os.environ["OPENAI_API_KEY_PROD"])
        call = {"name": "fetch", "arguments": {"key": os.environ["AZURE_KEY"]}}
        return {"answer": "401 for " + os.environ["AZURE_KEY"], "tool_calls": [call]}
    yield ask
    raise RuntimeError(os.environ["hf_token"])
"""


@pytest.mark.processes
@pytest.mark.parametrize("mode", ["--oloproof-concurrency=1", "--oloproof-concurrency=2", "-n1"])
def test_keys_are_masked_on_every_way_out_but_evaluators_see_them(shop, cli, monkeypatch, mode):  # noqa: F811
    for name in ("AZURE_KEY", "OPENAI_API_KEY_PROD", "hf_token"):
        monkeypatch.setenv(name, f"sk-dummy-{name[::-1]}-0123456789")
    shop.cases("fine", "raise")
    leaks = "[good, Regex(criterion='leaks', pattern='sk-d[u]mmy')]"
    shop.suite(
        leaks,
        adapter=LEAKY,
        arguments="output, record_property",
        body="record_property('said', output); assert not output",
    )
    reports = "--oloproof-html=r.html", "--oloproof-markdown=r.md", "--junitxml=r.xml"
    text = shop.run(mode, *reports).text
    cli("export latest --output bundle")
    files = b"".join(path.read_bytes() for path in shop.path.rglob("*") if path.is_file())
    assert b"sk-dummy" not in files + text.encode()
    assert ("[AZURE_KEY]" in text, shop.metric("leaks")["estimate"]) == (True, 1)
