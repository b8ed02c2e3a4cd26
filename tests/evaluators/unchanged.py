"""Evaluators whose meaning release 0.1.0 already covered. `python unchanged.py` prints their
fingerprints, in which this file's source has a part."""

import dataclasses
import functools
import json
import textwrap
import threading

from oloproof.evaluators import Evaluator, RubricJudge, evaluator
from oloproof.evaluators.fingerprint import specify
from oloproof.providers import Models


class Logging:
    def __init__(self, retries=2):
        self.model = "big"
        self.retries = retries
        self.calls = 0
        self.seen = []
        self.last = None
        self.lock = threading.Lock()
        self._url = "http://localhost"

    def __call__(self, request):
        self.calls += 1
        self.seen.append(request)


class Spelt(Evaluator):
    criterion = "c"
    is_judge = True
    rubric = textwrap.dedent("""
        Be kind.
          Always.
    """).strip()


class Given(Evaluator):
    criterion = "c"
    is_judge = True

    def __init__(self, *, text):
        self.rubric = text


class Filled(Given):
    def __init__(self, *, tone):
        self.rubric = f"Be {tone}."


@dataclasses.dataclass
class Rules:
    words: list
    sizes: set


def closing_over(limit, log):
    def check(subject, scale=2, words=["a"], *, strict=True):  # noqa: B006
        log.append(subject)
        return limit * scale, words, strict

    return check


def counting(tally):
    def check(subject):
        tally["calls"] += 1

    return check


@functools.cache
def cached(subject, limit=3):
    return limit


EVALUATORS = [
    evaluator("c")(counting({"calls": 0})),
    evaluator("c")(cached),
    RubricJudge(criterion="c", rubric_text="r", provider=Logging())._bind(Models()),
    Spelt(),
    Given(text="Be kind."),
    Filled(tone="kind"),
    Evaluator(criterion="c", scope="turn"),
    evaluator("c")(closing_over(5, [])),
    evaluator("c")(functools.partial(closing_over, Rules(["a"], {8, 1, 64}))),
]

if __name__ == "__main__":
    print(json.dumps([specify(one).fingerprint[:12] for one in EVALUATORS]))
