version: 1
report_only: [right_plan]  # It shows which turn goes wrong, and blocks nothing.
rules:
  - {id: completion-no-worse, kind: non_inferiority, metric: conversation_completed, margin: 0.05}
  - {id: coherence-better, kind: superiority, metric: plan_coherent}
