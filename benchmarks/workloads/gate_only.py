"""Prints the seconds that intervals and the gate take on the latest run, imports included."""

import time

from oloproof.engine.results import result_of
from oloproof.gate.policy import load_policy
from oloproof.store.project import Project

project = Project.find()
found, policy = project.resolve("latest"), load_policy("release.yaml")
started = time.perf_counter()
assert result_of(project, found, policy).gate.exit_code == 0
print(time.perf_counter() - started)
