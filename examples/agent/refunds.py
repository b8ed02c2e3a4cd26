"""A refund agent with two tools, and a customer who reacts to what it says."""

import random
import re


def check_order(order):
    return {"order": order, "refundable": not order.endswith("7")}


def issue_refund(order):
    return {"order": order, "refunded": True}


class RefundAgent:
    """`haste` is how often it pays out before it has looked at the order: the bug."""

    def __init__(self, seed, haste=0.15):
        # A model's sampling is what varies between trials. A seed makes the example repeatable.
        self.hasty = random.Random(seed).random() < haste
        self.order = None

    def ask(self, text):
        self.calls = []
        answer = self.reply(text)
        usage = {"input_tokens": len(text.split()), "output_tokens": len(answer.split())}
        return {"answer": answer, "tool_calls": self.calls, "usage": usage}

    def reply(self, text):
        if self.order and text.startswith("Yes"):
            self.use(issue_refund)
            return f"Order {self.order} is refunded."
        if not (found := re.search(r"A\d+", text)):
            return "What is the order number?"
        self.order = found[0]
        if self.hasty:
            self.use(issue_refund)
            return f"Order {self.order} is refunded."
        if self.use(check_order)["refundable"]:
            return f"Order {self.order} qualifies. Shall I refund it?"
        return f"Order {self.order} is past the refund period."

    def use(self, tool):
        result = tool(self.order)
        self.calls.append(
            {"name": tool.__name__, "arguments": {"order": self.order}, "result": result}
        )
        return result


def customer(view):
    """Writes the user's next message, or returns None when there is nothing more to say."""
    order = re.search(r"A\d+", view.goal)[0]
    if not view.turns:
        return "I want my money back." if view.persona == "vague" else f"Please refund {order}."
    answer = view.turns[-1].answer
    if "order number" in answer:
        return f"It is {order}."
    return "Yes, please." if answer.endswith("?") else None
