PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

# make demo ARGS="--images FOLDER"
demo: .venv/has-examples
	$(BIN)/python examples/resume_on_other_ranks.py $(ARGS)

# make test ARGS="-k position"
test: lint
	$(BIN)/pytest $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench ARGS=throughput
bench: .venv/has-dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installs the extra of that name.
.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
