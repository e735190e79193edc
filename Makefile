PYTHON ?= python3
BIN := .venv/bin
LEROBOT := .venv-lerobot
OLDEST := .venv-oldest
OLDEST_JAX := .venv-oldest-jax
NEWEST := .venv-newest
TEST_TOOLS := hypothesis psutil pytest pytest-timeout pytest-xdist
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

# Compiling all of torch and its friends takes minutes, so modules are compiled when first used.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-gpu test-compat lint bench test-lerobot bench-lerobot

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

# This installs nothing: it uses the torch, and the JAX if there is one, that $(PYTHON) has.
test-gpu: export PYTHONPATH = src
test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch sees no GPU.')"
	JAX_PLATFORMS=cuda $(PYTHON) -m unittest --verbose tests.gpu.test_torch tests.gpu.test_jax
	$(PYTHON) -m benchmarks.gpu

test-compat: $(OLDEST)/ready $(OLDEST_JAX)/ready $(NEWEST)/ready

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

# This turns each "name>=version" of pyproject.toml into "name==version".
OLDEST_PINS = $(shell sed -n '/^.project.$$/,/^.tool/p' pyproject.toml | grep -oE '[a-z-]+>=[0-9.]+' | sed 's/>=/==/')

$(OLDEST)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python $(INSTALL) $(filter-out jax==%,$(OLDEST_PINS)) $(TEST_TOOLS) torchdata --editable ".[examples]"
	touch $@

# The oldest JAX needs a newer NumPy than the oldest.
$(OLDEST_JAX)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST_JAX)
	$(OLDEST_JAX)/bin/python $(INSTALL) $(filter jax==%,$(OLDEST_PINS)) $(TEST_TOOLS) flax optax orbax-checkpoint --editable .
	touch $@

$(NEWEST)/ready: pyproject.toml
	micromamba create --yes --quiet --prefix $(CURDIR)/$(NEWEST) --channel conda-forge python pip
	$(NEWEST)/bin/python $(INSTALL) $(TEST_TOOLS) --editable .
	touch $@

# old/ shadows it with the last release that writes format v2.1.
$(LEROBOT)/ready:
	$(PYTHON) -m venv $(LEROBOT)
	$(LEROBOT)/bin/python $(INSTALL) lerobot==0.4.4 hypothesis psutil pytest pytest-timeout --editable .
	$(LEROBOT)/bin/python $(INSTALL) --no-deps --upgrade --target $(LEROBOT)/old lerobot==0.3.3 datasets==3.6.0
	touch $@
