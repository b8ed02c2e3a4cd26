import inspect_ai
from assistant import CONCURRENCY, ask_async, rows
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import solver


@solver
def assistant():
    async def solve(state, generate):
        state.metadata["answers"] = [await ask_async(text) for text in state.metadata["turns"]]
        return state

    return solve


@scorer(metrics=[mean()])
def completed():
    async def score(state, target):
        return Score(value=all(state.metadata["answers"]))

    return score


@scorer(metrics=[mean()])
def noted():
    async def score(state, target):
        return Score(value="Noted" in state.metadata["answers"][-1])

    return score


samples = [Sample(id=r["id"], input=r["input"]["turns"][0], metadata=r["input"]) for r in rows()]
task = inspect_ai.Task(dataset=samples, solver=assistant(), scorer=[completed(), noted()])
(log,) = inspect_ai.eval(task, model="mockllm/model", max_samples=CONCURRENCY, display="none")
assert [score.metrics["mean"].value for score in log.results.scores] == [1, 1]
