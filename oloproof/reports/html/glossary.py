"""The report's terms, for a reader who has not read the manual."""

from __future__ import annotations

import re

from oloproof.model.result import Action, Metric, State

STATES = {
    State.PASS: "The evidence shows that the rule is met.",
    State.FAIL: "The evidence shows that the rule is not met.",
    State.INSUFFICIENT_EVIDENCE: "The evidence does not yet show whether the rule is met.",
    State.MANUAL_REVIEW: "The policy leaves this rule to a person.",
}

ACTIONS = {
    Action.ALLOW: "Every rule passed, so this version may be released.",
    Action.WARN: "Some rule did not pass, but the policy lets this version be released.",
    Action.BLOCK: "This version may not be released.",
}

LEADS = {
    State.FAIL: "Failed",
    State.MANUAL_REVIEW: "Waiting for a person's review",
    State.INSUFFICIENT_EVIDENCE: "Too little evidence to decide",
}
"""What stands before the names of the rules that are in each state."""


def meaning(metric: Metric) -> str:
    """What a metric measures, where its name does not say."""
    if metric.power is None:
        return ""
    if metric.power == 1:
        return "the chance that a case passes one try"
    return f"the chance that a case passes {metric.power} tries out of {metric.power}"


_TERMS = {
    "Interval": "The range in which the true value lies. More cases make it narrower.",
    "Estimate": "The mean of the values that were seen.",
    "Case": "One row of the dataset: what the user says, and what is expected.",
    "Trial": "One conversation of a case. A case that is repeated has several.",
    "Turn": "One message from the user, and the assistant's reply.",
    "Observed": "A value that was seen, and counts.",
    "Missing": (
        "A value that was planned and not seen, because of a crash, a timeout or a skip. The "
        "interval allows for its being as bad, or as good, as it could have been."
    ),
    "Excluded": "A value to which the check does not apply. It counts neither way.",
    "Cluster": (
        "Values that tend to pass or fail together: the turns of a conversation, the trials of a "
        "case, or the cases of a group. Each cluster is one piece of evidence."
    ),
    "Baseline": "The version that the candidate is compared with, such as the released one.",
    "Candidate": "The version that is being decided on.",
    "Pair": "A value of the candidate beside the baseline's for the same case.",
    "Margin": "How much worse than the baseline a rule lets the candidate be.",
    "Regression": "A case that passed on the baseline and fails now.",
    "Broke": "A case that always passed on the baseline, and now never does.",
    "Flaky": "A case that passes some tries and fails others.",
    "Replay": "A case played again, to tell one that broke from a flaky one. No metric counts it.",
    "pass^": (
        "pass^k is the chance that a case passes every one of k tries. It is lower than the pass "
        "rate where the assistant is inconsistent."
    ),
    "Approximate": "An interval found by resampling, whose confidence is close to the stated one.",
    "Betting": "An interval whose confidence holds exactly, however the values are spread.",
    "On these cases": "The claim is about the cases of this dataset, and not about others.",
    "Concentrated": "More common with this metadata value than chance explains. It is a clue.",
    "Shortest script": "A case with turns taken out for as long as it still failed the same way.",
    "Beyond a limit": "A score or a label on the wrong side of a rule's limit.",
    "Judge": "A model that reads a conversation and gives a verdict.",
    "Label": "A person's verdict on a conversation, or the category that a check gave it.",
    "Valid": "The judge agreed with people's labels as often as the policy asks.",
    "Agreement": "How often the judge and people gave the same verdict.",
    "Bias": "By how much the judge's rate is above that of people.",
    "Audited": "Corrected by people's labels on a random sample of these very conversations.",
    "Bounded": "Widened by the errors that the judge made on earlier, labelled conversations.",
    "Waived": "A failure that the policy lets pass by name, under report_only.",
    "Not gated": "A judge or a score that no rule names. It is reported, and decides nothing.",
    "Not reached": (
        "A case that was not needed, since those before it had settled the gate. It is neither "
        "missing nor failed."
    ),
    "Latency": "The time that the assistant took for a turn. Half take less than the median.",
    "p95": "The latency that 95 turns in 100 stay under.",
    "Token": "A piece of a word, the unit in which a model's use is counted and paid for.",
    "Exit": "The command's exit code. Only 0 lets a release go on.",
}


def terms(page: str) -> dict[str, str]:
    """The terms that a page uses, each with its meaning."""
    text = re.sub(r"<[^>]*>", " ", page)
    states = {state.replace("_", " "): STATES[state] for state in State}
    used = {state: meaning for state, meaning in states.items() if state in text}
    for term, meaning in _TERMS.items():
        if re.search(rf"\b{re.escape(term)}", text, re.IGNORECASE):
            used[term.replace("^", "^k")] = meaning
    return used
