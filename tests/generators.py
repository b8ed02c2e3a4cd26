"""Two public datasets in shapes of their own, as rows."""

import json


def tau_bench(path):
    """sierra-research/tau-bench (MIT): four trials of each task."""
    for run in json.loads(path.read_text(encoding="utf-8")):
        messages = run["traj"]
        if "###STOP###" in (messages[-1]["content"] or ""):
            messages = messages[:-1]  # The simulated user's sign-off expects no answer.
        yield {
            "id": run["task_id"],
            "repeat": run["trial"],
            "messages": messages,
            "metadata": {"reward": run["reward"]},
        }


def conture(path):
    """alexa/conture (CC-BY-4.0): dialogues whose turns Mechanical Turk workers rated 0 to 2."""
    for dialogue in json.loads(path.read_text(encoding="utf-8")):
        turns = dialogue["turns"]
        yield {
            "id": dialogue["dialog_id"],
            "messages": [
                {"role": role, "content": turn[side].partition(":")[2].strip()}
                for turn in turns
                for role, side in (("user", "user"), ("assistant", "chatbot"))
            ],
            "expected": {"turns": [{"rating": turn["overall impression"]} for turn in turns]},
        }
