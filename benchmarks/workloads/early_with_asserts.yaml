stop_early: true
report_only: [conversation_completed, test_chat]
rules:
  - {metric: noted, min: 0.80}
