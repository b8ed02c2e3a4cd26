"""A module for each agent framework, with the reader of its results and its ready session.

A reader knows a framework's objects by their attributes. The framework itself is imported only
once a session has been given one of its agents, so none is a dependency.
"""
