"""HTML that needs no network: the report, a notebook's table, history, and review."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources

import jinja2

from oloproof.model.result import History, Result
from oloproof.model.words import count, some
from oloproof.privacy import redacted
from oloproof.reports import causes, coverage, wording
from oloproof.reports.agreement import figures
from oloproof.reports.html import axis, glossary
from oloproof.reports.html.cases import CaseList


def result_html(result: Result) -> str:
    result = redacted(result, with_rows=True)
    cases = CaseList(result)
    return _scripted_page("report", ["search", "report"], cases.data, result=result, links=cases)


def review_html(data: object) -> str:
    return _scripted_page("review", ["review"], data)


def _scripted_page(name: str, scripts: list[str], data: object, **names: object) -> str:
    """A page whose scripts draw conversations from `data`, which can never be read as markup."""
    script = "".join(_asset(f"scripts/{one}.js") for one in ("conversation", *scripts))
    return _fill(
        f"{name}.html",
        style=_style("conversation", name),
        script=script,
        # The page's policy lets this one script run, and nothing load.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c"),
        **names,
    )


def notebook_html(result: Result) -> str:
    """The gate, the rules and the metrics as plain tables, which take the notebook's own style."""
    return wording.printable(_fill("notebook.html", result=redacted(result)))


def history_html(history: History) -> str:
    return _fill("history.html", history=history, style=_style("report", "history"))


def _asset(name: str) -> str:
    """A script, a style sheet or a template that comes with this package."""
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _style(*names: str) -> str:
    return "".join(_asset(f"styles/{name}.css") for name in ("base", *names))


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
        axis=axis,
        glossary=glossary,
        figures=figures,
        count=count,
        some=some,
        causes=causes,
        covering=coverage,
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
