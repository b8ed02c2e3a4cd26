"""The built-in checks: evaluators that are plain code and ask no model."""
