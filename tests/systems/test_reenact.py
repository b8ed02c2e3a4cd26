"""A log, played against an agent that asks its questions in another order."""

import json

import oloproof
from oloproof.evaluators import Contains


def logged(order):
    said = ["I want a refund.", "Which order?", order, "Why?", "It broke.", f"Refunded {order}."]
    messages = [
        {"role": "assistant" if number % 2 else "user", "content": text}
        for number, text in enumerate(said)
    ]
    return {"id": order, "messages": messages, "expected": {"answer": f"Refunded {order}"}}


def reordered_agent():
    heard = []

    def ask(text):
        heard.append(text)
        return ["Why?", "Which order?", f"Refunded {text}."][len(heard) - 1]

    return ask


def model_that_reads_the_prompt(request):
    """It answers a question as the recorded user did, and knows only what the prompt tells it."""

    def texts(name):
        lines = request.messages[1]["content"].split(f"<{name}>\n")[1].split(f"</{name}>")[0]
        return [json.loads(line)["content"] for line in lines.splitlines()]

    recorded = texts("recorded")
    replies = dict(zip(recorded[1::2], recorded[2::2], strict=False))
    message = replies.get(texts("conversation")[-1], "")
    return json.dumps({"done": not message, "message": message})


def test_a_reenacted_log_passes_where_a_replayed_one_cannot(tmp_path):
    def passed(user):
        result = oloproof.evaluate(
            system=reordered_agent,
            dataset=[logged(f"A{number}") for number in range(20)],
            evaluators=[Contains(criterion="refunded")],
            user=user,
            store=tmp_path,
        )
        metric = result.metric("refunded")
        return metric.estimate, metric.n_observed

    assert passed(None) == (0, 20)
    user = oloproof.SimulatedUser(reenact=True, provider=model_that_reads_the_prompt)
    assert passed(user) == (1, 20)
