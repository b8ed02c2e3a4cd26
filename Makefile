PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

# The tests start Python many times, and each would otherwise compile everything again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-processes test-frameworks lint

# pytest-asyncio is there for the tests, and would open the demo with a warning of its own.
demo: .venv/installed
	cd examples/quickstart && "$(BIN)/pytest" -p no:asyncio --oloproof-policy release.yaml

# The tests often wait, so three workers keep two cores busier than two do.
test: .venv/installed
	"$(BIN)/pytest" -n 3 -m "not processes"

# Starting a browser, or pytest again for xdist, kills and examples, is slow, so those run apart.
test-processes: .venv/installed
	"$(BIN)/pytest" -n 2 -m processes

# The real agent frameworks are large, and no dependency of ours, so they have their own environment.
test-frameworks: .venv-frameworks/installed
	OLOPROOF_TEST_FRAMEWORKS=1 .venv-frameworks/bin/pytest tests/frameworks

lint: .venv/installed
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet --no-compile -e ".[dev]"
	touch $@

.venv-frameworks/installed: pyproject.toml tests/frameworks/requirements.txt
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/pip install --quiet --no-compile -e . hypothesis -r tests/frameworks/requirements.txt
	touch $@
