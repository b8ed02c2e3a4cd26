PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: demo test lint

demo: .venv/installed
	cd examples/quickstart && "$(BIN)/pytest" --oloproof-policy release.yaml

test: .venv/installed
	"$(BIN)/pytest" -n 2

lint: .venv/installed
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet -e ".[dev]"
	touch $@
