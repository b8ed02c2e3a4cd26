"""A refund agent with two tools and a database, and a customer who reacts to what it says."""

import random
import re


def create_orders(db, orders):
    db.execute("CREATE TABLE orders (id TEXT PRIMARY KEY, days_old INTEGER, status TEXT)")
    db.executemany("INSERT INTO orders VALUES (:id, :days_old, 'paid')", orders)


def check_order(db, order):
    (days_old,) = db.execute("SELECT days_old FROM orders WHERE id = ?", [order]).fetchone()
    return {"order": order, "refundable": days_old <= 30}


def issue_refund(db, order):
    db.execute("UPDATE orders SET status = 'refunded' WHERE id = ?", [order])
    return {"order": order, "refunded": True}


class RefundAgent:
    """`haste` is how often it pays out before it has looked at the order: the bug."""

    def __init__(self, db, seed, haste=0.15):
        self.db = db
        # A model's sampling is what varies between trials. A seed makes the example repeatable.
        self.hasty = random.Random(seed).random() < haste
        self.order = None

    def end_state(self):
        """What the conversation did to the database, whatever the agent said about it."""
        return {"orders": dict(self.db.execute("SELECT id, status FROM orders"))}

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
        result = tool(self.db, self.order)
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
