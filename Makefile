# make train [RECIPE=deepseek-tiny] [ARGS="train.steps=100"]
# make test [TESTS=tests/core]
PYTHON ?= python3
VENV ?= .venv
RECIPE ?= olmo-tiny
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=worksteal --durations=15

.PHONY: train bench gpu alarm-rates kills test test-all lint docs

train: $(VENV)/.installed
	$(BIN)/moe-plugin train $(RECIPE) $(ARGS)

bench: $(VENV)/.installed
	$(BIN)/moe-plugin bench $(ARGS)

gpu: $(VENV)/.installed
	$(BIN)/python -m integration.gpu $(ARGS)

alarm-rates: $(VENV)/.installed
	$(BIN)/python -m integration.diagnostics.alarm_rates

kills: $(VENV)/.installed
	$(PYTEST) integration/recipes/test_kills.py::test_a_killed_run_resumes_to_the_bit

test: $(VENV)/.installed
	$(PYTEST) -m "not slow" $(TESTS)

test-all: $(VENV)/.installed
	$(PYTEST) $(TESTS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs-installed
	$(BIN)/python docs/generate_reference.py $(ARGS)
	$(BIN)/mkdocs build --strict

$(VENV)/.docs-installed: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[docs]'
	touch $@

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --editable '.[test,lint]'
	touch $@
