PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: demo test lint

# pytest-asyncio is there for the tests, and would open the demo with a warning of its own.
demo: .venv/installed
	cd examples/quickstart && "$(BIN)/pytest" -p no:asyncio --oloproof-policy release.yaml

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
