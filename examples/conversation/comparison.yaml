version: 1
rules:
  - {id: completion-no-worse, kind: non_inferiority, metric: conversation_completed, margin: 0.05}
  - {id: coherence-better, kind: superiority, metric: plan_coherent}
