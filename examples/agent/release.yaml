version: 1
report_only: [right_order]  # Any other check without a rule must hold in every trial.
rules:
  - {id: usually-checks, metric: checks_first, min: 0.70}
  - {id: reliably-checks, metric: checks_first.pass^4, min: 0.80}
  - {id: no-loops, metric: no_tool_loop, max_failures: 0}
  - {id: right-refunds, metric: end_state, max_failures: 0}
