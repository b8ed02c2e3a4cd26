stop_early: true
rules:
  - {metric: noted, min: 0.80}
