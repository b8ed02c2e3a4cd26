"""The report's terms, for a reader who has not read the manual."""

from __future__ import annotations

from oloproof.model.result import Action, Metric, Result, State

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


def terms(result: Result) -> dict[str, str]:
    """Those that this report uses."""
    metrics = [*result.metrics, *result.differences]
    found = {
        state.replace("_", " "): STATES[state]
        for state in State
        if any(decision.state is state for decision in result.decisions)
    }
    found["Interval"] = (
        "The range in which the true value lies, with "
        f"{result.confidence_level * 100:g}% confidence. More cases make it narrower."
    )
    found["Missing"] = (
        "A value that was planned and not seen, because of a crash, a timeout or a skip. The "
        "interval allows for its being as bad, or as good, as it could have been."
    )
    found["Excluded"] = "A value to which the check does not apply. It counts neither way."
    if any(metric.n_clusters != metric.n_observed + metric.n_missing for metric in metrics):
        found["Cluster"] = (
            "Values that tend to pass or fail together: the turns of a conversation, the trials "
            "of a case, or the cases of a group. Each cluster is one piece of evidence."
        )
    if result.differences:
        found["Pair"] = "A value of the candidate beside the baseline's for the same case."
    if any(metric.power for metric in metrics):
        found["pass^k"] = (
            "The chance that a case passes every one of k tries. It is lower than the pass rate "
            "where the assistant is inconsistent."
        )
    counts_regressions = any(decision.regressions for decision in result.decisions)
    if counts_regressions:
        found["Broke"] = "A case that always passed on the baseline, and now never does."
    if counts_regressions or result.stability:
        found["Flaky"] = "A case that passes some tries and fails others."
    if result.not_reached:
        found["Not reached"] = (
            "A case that was not needed, since those before it had settled the gate. It is "
            "neither missing nor failed."
        )
    return found
