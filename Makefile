PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu quick lint

demo: .venv/installed
	$(BIN)/rolltape demo --force

test: .venv/installed-dev
	$(BIN)/pytest

# DEVICE=cpu runs the same tests, with the same report, on the CPU builds.
DEVICE ?= cuda
test-gpu: .venv/installed-dev
	ROLLTAPE_TEST_DEVICE=$(DEVICE) $(BIN)/pytest -m gpu -p tests.support.gpu_report --tb=short

quick: .venv/installed-dev
	$(BIN)/pytest -m "not engine"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable ".[dev,ray]"
	touch $@
