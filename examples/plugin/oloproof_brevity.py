"""A pytest plugin that adds the evaluator type `max_words`."""

from oloproof.evaluators import Evaluator, Subject, Verdict


class MaxWords(Evaluator):
    """Passes on each turn whose answer has at most `limit` words."""

    type_name = "max_words"

    def __init__(self, *, limit: int = 60, criterion: str = "max_words") -> None:
        super().__init__(criterion=criterion, scope="turn")
        if type(limit) is not int or limit < 1:
            raise ValueError(f"limit must be a whole number, 1 or more; found {limit!r}")
        self.limit = limit

    def evaluate(self, subject: Subject) -> Verdict:
        words = len(subject.output["answer"].split())
        return Verdict(words <= self.limit, rationale=f"{words} words, of {self.limit} allowed")


def pytest_oloproof_evaluator_types() -> list[type[Evaluator]]:
    return [MaxWords]
