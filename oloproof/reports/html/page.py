"""Fill the page's template."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources

import jinja2

from oloproof.model.result import Decision, Result
from oloproof.model.words import count, some
from oloproof.reports import wording
from oloproof.reports.agreement import figures
from oloproof.reports.html import axis
from oloproof.reports.html.chats import chats


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _rules(result: Result) -> list[list[Decision]]:
    """Each rule's decisions, the rules that block first."""
    rules: dict[str, list[Decision]] = {}
    for decision in result.decisions:
        rules.setdefault(decision.rule_id, []).append(decision)
    return sorted(rules.values(), key=lambda own: min(map(wording.urgency, own)))


def result_html(result: Result) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(w=wording, axis=axis, figures=figures, count=count, some=some)
    script = _asset("report.js")
    data = json.dumps(chats(result), ensure_ascii=False, separators=(",", ":"))
    return environment.get_template("report.html").render(
        result=result,
        rules=_rules(result),
        style=_asset("report.css"),
        script=script,
        # The page's policy lets this one script run, and nothing load.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),
    )
