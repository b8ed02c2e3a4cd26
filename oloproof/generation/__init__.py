"""Cases written by a model from the user's own material.

`sources` reads the material and finds quotes in it, and `generator` has the cases written.
"""
