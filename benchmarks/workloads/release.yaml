version: 1
rules:
  - {id: completion-floor, metric: conversation_completed, min: 0.75}
  - {id: noted-floor, metric: noted, min: 0.75}
