stop_early: true
report_only: [conversation_completed]
rules:
  - {metric: noted, min: 0.80}
