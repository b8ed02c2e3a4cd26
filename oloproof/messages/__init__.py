"""Any vendor's message to ours, for logs, traces and live replies alike."""
