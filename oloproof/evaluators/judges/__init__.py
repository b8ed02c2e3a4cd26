"""Evaluators that ask a model. Their rules decide nothing until they have been validated."""
