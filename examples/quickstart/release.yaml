version: 1
rules:
  - {id: always-answers, metric: conversation_completed, max_failures: 0}
  - {id: memory-floor, metric: remembers_order, min: 0.80}
