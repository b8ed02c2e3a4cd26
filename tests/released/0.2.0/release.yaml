rules:
  - {metric: conversation_completed, max_failures: 0}
  - {metric: contains, min: 0.8}
  - {metric: tool_not_called, max_failures: 0, by: kind}
  - {metric: polite, min: 0.2}
