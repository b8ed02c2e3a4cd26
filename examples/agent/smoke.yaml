# The policy under which main makes its baseline. It lets flaky cases fail, and keeps an outage
# from becoming what pull requests are compared with.
version: 1
report_only: "*"
rules:
  - {id: mostly-answers, metric: conversation_completed, min: 0.5}
