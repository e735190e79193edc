PYTHON ?= python3
BIN := .venv/bin
LEROBOT := .venv-lerobot
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

# Compiling all of torch and its friends takes minutes, so modules are compiled when first used.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast lint bench test-lerobot bench-lerobot

# make demo ARGS="--images FOLDER"
demo: .venv/has-examples
	$(BIN)/python examples/resume_on_other_ranks.py $(ARGS)

# make test ARGS="-k position"
test: lint
	$(PYTEST) $(ARGS)

test-fast: .venv/has-dev
	$(PYTEST) -m "not slow" $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench ARGS="small large"
bench: .venv/has-peers
	$(BIN)/python -m benchmarks $(ARGS)

# lerobot pins older dependencies, several gigabytes of them, so these two are not part of `test`.
test-lerobot bench-lerobot: export HF_HUB_OFFLINE = 1
test-lerobot bench-lerobot: export HF_DATASETS_CACHE = $(CURDIR)/$(LEROBOT)/cache

test-lerobot: $(LEROBOT)/ready
	$(LEROBOT)/bin/python -m tests.lerobot.write_fixture $(LEROBOT)/written
	PYTHONPATH=$(LEROBOT)/old $(LEROBOT)/bin/python -m tests.lerobot.write_fixture $(LEROBOT)/written
	LEROBOT_FIXTURES=$(LEROBOT)/written $(LEROBOT)/bin/python -m pytest tests/lerobot

bench-lerobot: $(LEROBOT)/ready
	$(LEROBOT)/bin/python -m benchmarks.robots

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installs the extra of that name.
.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable ".[$*]"
	touch $@

# old/ shadows it with the last release that writes format v2.1.
$(LEROBOT)/ready:
	$(PYTHON) -m venv $(LEROBOT)
	$(LEROBOT)/bin/python $(INSTALL) lerobot==0.4.4 hypothesis psutil pytest pytest-timeout --editable .
	$(LEROBOT)/bin/python $(INSTALL) --no-deps --upgrade --target $(LEROBOT)/old lerobot==0.3.3 datasets==3.6.0
	touch $@
