version: 1
report_only: [right_plan]  # It shows which turn goes wrong, and blocks nothing.
rules:
  - {id: completion-floor, metric: conversation_completed, min: 0.75}
  - {id: coherence-floor, metric: plan_coherent, min: 0.80}
