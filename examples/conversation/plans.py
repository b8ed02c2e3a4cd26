"""An assistant that answers questions about three price plans, in two versions."""

import re

PLANS = {
    "Starter": {"price": "$9 a month", "seats": "3 seats", "storage": "10 GB", "support": "email"},
    "Team": {"price": "$49 a month", "seats": "25 seats", "storage": "200 GB", "support": "chat"},
    "Scale": {"price": "$199 a month", "seats": "500 seats", "storage": "5 TB", "support": "phone"},
}
DEFAULT_PLAN = "Starter"

TOPICS = {
    "seats": (r"seat|user|people|colleague", "The {plan} plan comes with {fact}."),
    "storage": (r"storage|space|files", "The {plan} plan includes {fact} of storage."),
    "support": (r"support|help", "On the {plan} plan you get support by {fact}."),
    "price": (r"", "The {plan} plan costs {fact}."),
}


class HandoffRequested(Exception):
    """The user asked for a person, so the assistant's part is over."""


class Baseline:
    """Forgets which plan is meant, and falls back on the default."""

    remembers = False

    def __init__(self):
        self.plan = DEFAULT_PLAN

    def ask(self, text):
        if re.search(r"\b(person|human)\b", text):
            raise HandoffRequested("the user asked for a person")
        named = next((plan for plan in PLANS if plan in text), None)
        self.plan = named or (self.plan if self.remembers else DEFAULT_PLAN)
        topic = next(name for name, (pattern, _) in TOPICS.items() if re.search(pattern, text))
        answer = TOPICS[topic][1].format(plan=self.plan, fact=PLANS[self.plan][topic])
        return {"answer": answer, "plan": self.plan}


class Candidate(Baseline):
    """Remembers the last plan that the user named."""

    remembers = True
