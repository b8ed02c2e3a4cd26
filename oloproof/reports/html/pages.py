"""Fill the templates."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources

import jinja2

from oloproof.model.history import History
from oloproof.model.masking import redacted
from oloproof.model.result import Decision, Result
from oloproof.model.words import count, some
from oloproof.reports import causes, selection, wording
from oloproof.reports import history as history_words
from oloproof.reports.agreement import figures
from oloproof.reports.html import axis, glossary
from oloproof.reports.html.cases import case_list
from oloproof.reports.html.links import Links
from oloproof.reports.html.suspects import failed_tests

# Each uses only those before it.
_SCRIPTS = ("elements", "address", "search", "chat", "case", "list")


def result_html(result: Result) -> str:
    result = redacted(result)
    links = Links(result)
    script = "\n".join(_asset(f"scripts/{name}.js") for name in _SCRIPTS)
    data = json.dumps(case_list(result, links), ensure_ascii=False, separators=(",", ":"))
    return _fill(
        "report.html",
        result=result,
        rules=_rules(result),
        links=links,
        failed_tests=failed_tests(result),
        style=_asset("styles/page.css") + _asset("styles/conversations.css"),
        script=script,
        # The page's policy lets this one script run, and nothing load.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),
    )


def notebook_html(result: Result) -> str:
    """The gate, the rules and the metrics as plain tables, which take the notebook's own style."""
    result = redacted(result)
    return wording.printable(_fill("notebook.html", result=result, rules=_rules(result)))


def history_html(history: History) -> str:
    style = _asset("styles/page.css") + _asset("styles/history.css")
    return _fill("history.html", history=history, words=history_words, style=style)


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _fill(template: str, **names: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: _asset(f"templates/{name}")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        w=wording,
        selection=selection,
        axis=axis,
        glossary=glossary,
        figures=figures,
        count=count,
        some=some,
        causes=causes,
        revision_words=history_words.revision_words,
    )
    environment.filters.update(capital=_capital, sentence=_sentence, tone=_tone)
    return environment.get_template(template).render(names)


def _capital(text: str) -> str:
    """Changes only a plain first word, since the rest may be a user's names."""
    first, space, rest = text.partition(" ")
    return first.capitalize() + space + rest if first.isalpha() and first.islower() else text


def _sentence(text: str) -> str:
    return _capital(text) if text.endswith((".", "?", "!")) else _capital(text) + "."


def _tone(state: str) -> str:
    """The CSS class that colours a decision's state or the gate's action."""
    return {"PASS": "pass", "ALLOW": "pass", "FAIL": "fail", "BLOCK": "fail"}.get(state, "open")


def _rules(result: Result) -> dict[str, list[Decision]]:
    """Each rule's decisions, the rules that block first."""
    rules: dict[str, list[Decision]] = {}
    for decision in result.decisions:
        rules.setdefault(decision.rule_id, []).append(decision)
    return dict(sorted(rules.items(), key=lambda rule: min(map(selection.urgency, rule[1]))))
