PYTHON ?= python3
BIN := .venv/bin
# Each worker needs a core and up to 10 GiB.
WORKERS ?= 2
INDEX_DATE := tests/support/index-date.txt

.PHONY: demo test test-gpu quick lint

demo: .venv/installed
	$(BIN)/rolltape demo --force

test: .venv/installed-dev
	$(BIN)/pytest -n $(WORKERS)

# DEVICE=cpu runs the same tests, with the same report, on the CPU builds.
DEVICE ?= cuda
test-gpu: .venv/installed-dev
	ROLLTAPE_TEST_DEVICE=$(DEVICE) $(BIN)/pytest -m gpu -p tests.support -p tests.support.gpu_report --tb=short

quick: .venv/installed-dev
	$(BIN)/pytest -n $(WORKERS) -m "not engine"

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

.venv/installed-dev: pyproject.toml $(INDEX_DATE) | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable ".[dev,ray]" \
		--exclude-newer $${UV_EXCLUDE_NEWER:-$$(cat $(INDEX_DATE))}
	touch $@
