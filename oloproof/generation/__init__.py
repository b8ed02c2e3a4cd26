"""Cases written by a model from the user's own material.

`sources` reads the material and finds quotes in it, `prompts` says what the model is asked and
which of its replies are kept, and `generator` spreads the cases and adds them to a dataset.
"""
