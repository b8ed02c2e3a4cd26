from assistant import CONCURRENCY, ask_async, rows
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Evaluator


class Completed(Evaluator):
    def evaluate(self, ctx):
        return all(ctx.output)


class Noted(Evaluator):
    def evaluate(self, ctx):
        return "Noted" in ctx.output[-1]


async def assistant(turns):
    return [await ask_async(text) for text in turns]


cases = [Case(name=row["id"], inputs=row["input"]["turns"]) for row in rows()]
dataset = Dataset(name="chat", cases=cases, evaluators=[Completed(), Noted()])
report = dataset.evaluate_sync(assistant, max_concurrency=CONCURRENCY, progress=False)
assert (len(report.cases), report.averages().assertions) == (len(cases), 1)
