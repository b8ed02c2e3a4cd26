# The gate for a pull request. It blocks when a case that always passed on main no longer does.
#
#   on main:       pytest --oloproof-repeats=3; oloproof export latest --output baseline
#   on a branch:   pytest --oloproof-policy=pull-request.yaml --oloproof-baseline=baseline
#
# To leave a case out until it is fixed, give its row "metadata": {"quarantine": "the reason"}.
version: 1
rules:
  - id: still-answers
    metric: conversation_completed
    max_regressions: 0
    where: {quarantine: null}
  - id: still-remembers
    metric: remembers_order
    max_regressions: 0
    where: {quarantine: null}
