version: 1
allow_approximate_methods: true
rules:
  - {id: turn-floor, metric: turn_right_plan, min: 0.80}
