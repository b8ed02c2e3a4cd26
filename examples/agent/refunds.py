"""A refund agent with tools and a database, and a customer who reacts to what it says."""

import random
import re

import oloproof


def create_orders(db, orders):
    db.execute("CREATE TABLE orders (id TEXT PRIMARY KEY, days_old INTEGER, status TEXT)")
    db.executemany("INSERT INTO orders VALUES (:id, :days_old, 'paid')", orders)


def check_order(db, order):
    (days_old,) = db.execute("SELECT days_old FROM orders WHERE id = ?", [order]).fetchone()
    return {"order": order, "refundable": days_old <= 30}


@oloproof.mockable  # A row's "mocks" can make this fail, and it then does not run.
def issue_refund(db, order):
    db.execute("UPDATE orders SET status = 'refunded' WHERE id = ?", [order])
    return {"order": order, "refunded": True}


def call_a_person(db, order):
    return {"order": order, "queued": True}


class RefundAgent:
    """`haste` is how often it pays out before it has looked at the order or asked: the bug."""

    def __init__(self, db, seed, haste=0.15):
        self.db = db
        # A model's sampling is what varies between trials. A seed makes the example repeatable.
        self.hasty = random.Random(seed).random() < haste
        self.order = None

    def describe_assistant(self):
        return {
            "tools": ["check_order", "issue_refund", "call_a_person"],
            "instructions": "Check an order before you refund it. Refund only with approval, and "
            "only within 30 days. If the customer asks for a person, call one.",
        }

    def end_state(self):
        """What the conversation did to the database, whatever the agent said about it."""
        return {"orders": dict(self.db.execute("SELECT id, status FROM orders"))}

    def ask(self, text):
        if "person" in text:
            return reply("A colleague will take over.", self.use(call_a_person))
        if not (found := re.search(r"A\d+", text)):
            return reply("What is the order number?")
        self.order = found[0]
        if self.hasty:
            return self.refund()
        checked = self.use(check_order)
        if not checked["result"]["refundable"]:
            return reply(f"Order {self.order} is past the refund period.", checked)
        waiting = self.call(issue_refund, status="pending")
        return reply(f"Order {self.order} qualifies. Shall I refund it?", checked, waiting)

    def answer_approval(self, approved):
        if approved:
            return self.refund()
        return reply("I have left the order as it is.", self.call(issue_refund, status="denied"))

    def refund(self):
        call = self.use(issue_refund)
        if call["status"] == "error":
            return reply("The refund did not go through. Please try again later.", call)
        return reply(f"Order {self.order} is refunded.", call)

    def use(self, tool):
        try:
            return self.call(tool, status="ok", result=tool(self.db, self.order))
        except RuntimeError as error:
            return self.call(tool, status="error", error=str(error))

    def call(self, tool, **outcome):
        return {"name": tool.__name__, "arguments": {"order": self.order}, **outcome}


def reply(answer, *calls):
    return {"answer": answer, "tool_calls": list(calls)}


def customer(view):
    """Writes the user's next message, or returns None when there is nothing more to say."""
    order = re.search(r"A\d+", view.goal)[0]
    if view.pending:
        return {"approve": view.persona != "changes their mind"}
    if not view.turns:
        return "I want my money back." if view.persona == "vague" else f"Please refund {order}."
    return f"It is {order}." if "order number" in view.turns[-1].answer else None
