# The gate for a pull request. It blocks when a case that always passed on main no longer does,
# or when the suite as a whole fails more often than main's flakiness explains.
#
#   on main:       pytest --oloproof-policy=smoke.yaml --oloproof-repeats=3
#                  oloproof export latest --output baseline
#   on a branch:   pytest --oloproof-policy=pull-request.yaml --oloproof-baseline=baseline
#
# Once the assistant calls a model, add --oloproof-record on main and --oloproof-reuse on a branch.
# A branch then pays only for the requests that it changes.
#
# To leave a case out until it is fixed, give its row "metadata": {"quarantine": "the reason"}.
version: 1
rules:
  - id: nothing-broke
    metric: "*"  # Every evaluator, so that a new one is gated at once.
    max_regressions: 0
    where: {quarantine: null}
