PYTHON ?= python3
BIN := .venv/bin
LEROBOT := .venv-lerobot
LEROBOT_VERSION := 0.7.1
OLDEST := .venv-oldest
OLDEST_FRAMEWORKS := .venv-oldest-frameworks
NEWEST := .venv-newest
SERVICES := .venv-services
DEEPSPEED := .venv/deepspeed
TEST_TOOLS := hypothesis ml_dtypes pandas psutil pytest pytest-timeout pytest-xdist rich scipy
ISOLATED := $(BIN)/python tests/services/isolated.py $(BIN)/pytest
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

# Compiling all of torch and its friends takes minutes, so modules are compiled when first used.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-fast test-install test-services test-deepspeed test-gpu test-compat lint bench test-lerobot bench-lerobot

# make demo ARGS="--images FOLDER"
demo: .venv/has-examples
	$(BIN)/python examples/resume_on_other_ranks.py $(ARGS)

# To read the site with its search, then run `.venv/bin/zensical serve`.
docs: .venv/has-docs
	$(BIN)/python tools/reference.py
	$(BIN)/python tools/manual.py

# make test ARGS="-k position"
test: lint
	$(PYTEST) $(ARGS)

test-fast: .venv/has-dev
	$(PYTEST) -m "not slow" $(ARGS)

# These tests start a real S3 server and a Ray cluster of two nodes, on loopback.
# Each has a process of its own, so that the cluster does not run beside the other tests.
test-services: .venv/has-dev $(SERVICES)/bin/weed
	PATH="$(CURDIR)/$(SERVICES)/bin:$$PATH" $(ISOLATED) tests/services/test_s3.py $(ARGS)
	$(ISOLATED) tests/services/ray $(ARGS)

# This makes an environment for each extra, which takes too long for `test`.
test-install: .venv/has-dev
	$(BIN)/pytest tests/install $(ARGS)

# DeepSpeed is kept off the path of the other tests, since Accelerate imports it wherever it can.
test-deepspeed: export PYTHONPATH = $(CURDIR)/$(DEEPSPEED)
test-deepspeed: export TRITON_CACHE_DIR = $(CURDIR)/$(DEEPSPEED)/cache
test-deepspeed: export DS_ACCELERATOR = cpu
test-deepspeed: export TORCHDYNAMO_DISABLE = 1
test-deepspeed: $(DEEPSPEED)/ready
	$(BIN)/pytest tests/deepspeed $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# This installs nothing: it uses the torch, and the JAX if there is one, that $(PYTHON) has.
test-gpu: export PYTHONPATH = src
test-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch sees no GPU.')"
	JAX_PLATFORMS=cuda $(PYTHON) -m unittest --verbose $(wildcard tests/gpu/test_*.py)
	$(PYTHON) -m benchmarks.gpu
	$(PYTHON) -m benchmarks.gpu_decode

# Each environment lacks some libraries, and skips the tests that need those.
COMPAT = -m pytest --numprocesses 2 --dist loadgroup -p tests.without $(ARGS) --without
ONLY_IN_DEV := albumentations griffe h5py lhotse monai torch_geometric torchcodec webdataset zarr zensical
OF_VISION := PIL av cv2 matplotlib numba simplejpeg skimage sklearn timm torchvision
OF_FRAMEWORKS := accelerate jax lightning pytorch_lightning sentence_transformers transformers trl

test-compat: $(OLDEST)/ready $(OLDEST_FRAMEWORKS)/ready $(NEWEST)/ready
	$(OLDEST)/bin/python $(COMPAT) "$(ONLY_IN_DEV) $(OF_FRAMEWORKS)" -W "ignore:Before datasets 5.1"
	$(OLDEST_FRAMEWORKS)/bin/python $(COMPAT) "$(ONLY_IN_DEV)" -W "ignore:Before datasets 5.1" \
		tests/frameworks tests/gpu tests/jax tests/released/test_frameworks.py tests/vision/test_frameworks.py
	$(NEWEST)/bin/python $(COMPAT) "$(ONLY_IN_DEV) $(OF_FRAMEWORKS) $(OF_VISION) datasets fsspec pyarrow torch"

# make bench ARGS="small large"
# One benchmark starts Ray, so all run as the tests of services do, with loopback alone.
bench: .venv/has-peers $(SERVICES)/bin/weed
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python -c \
		"import huggingface_hub as hub; hub.hf_hub_download('openai-community/gpt2', 'tokenizer.json')"
	PATH="$(CURDIR)/$(SERVICES)/bin:$$PATH" $(BIN)/python tests/services/isolated.py $(BIN)/python -m benchmarks $(ARGS)

# lerobot needs Python 3.12 and several gigabytes of its own, so these two are not part of `test`.
test-lerobot bench-lerobot: export HF_HUB_OFFLINE = 1
test-lerobot bench-lerobot: export HF_DATASETS_CACHE = $(CURDIR)/$(LEROBOT)/cache
# torchcodec looks for FFmpeg's libraries here.
test-lerobot bench-lerobot: export LD_LIBRARY_PATH = $(CURDIR)/$(LEROBOT)/lib

test-lerobot: $(LEROBOT)/has-$(LEROBOT_VERSION)
	$(LEROBOT)/bin/python -m tests.lerobot.write_fixture $(LEROBOT)/written
	PYTHONPATH=$(LEROBOT)/old $(LEROBOT)/bin/python -m tests.lerobot.write_fixture $(LEROBOT)/written
	$(LEROBOT)/bin/python -m tests.lerobot.write_sensors $(LEROBOT)/written
	LEROBOT_FIXTURES=$(CURDIR)/$(LEROBOT)/written $(LEROBOT)/bin/python -m pytest tests/lerobot $(ARGS)

bench-lerobot: $(LEROBOT)/has-$(LEROBOT_VERSION)
	$(LEROBOT)/bin/python -m benchmarks.robots $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installs the extra of that name.
.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable ".[$*]"
	touch $@

# This gives the requirements on the named lines of pyproject.toml, with == for each >=.
oldest = $(shell grep -E '^($(1)) = ' pyproject.toml | grep -oE '[a-z-]+>=[0-9.]+' | sed 's/>=/==/')

$(OLDEST)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python $(INSTALL) $(call oldest,dependencies|torch|datasets|files|lerobot|vision|naflex|fast|plot) \
		$(TEST_TOOLS) scikit-image torchdata --editable ".[examples]"
	touch $@

# The oldest JAX and transformers need a newer NumPy and PyTorch than the oldest.
# Later versions of trl that fit these need a GPU. The other limits spare pip a search of hours.
$(OLDEST_FRAMEWORKS)/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST_FRAMEWORKS)
	$(OLDEST_FRAMEWORKS)/bin/python $(INSTALL) $(call oldest,accelerate|transformers|lightning|jax) \
		$(TEST_TOOLS) flax optax orbax-checkpoint scikit-image torchdata \
		"datasets<5" "etils<1.15" "sentence-transformers<6" "trl<1.15" \
		--editable ".[datasets,examples,files,naflex,vision]"
	touch $@

$(NEWEST)/ready: pyproject.toml
	micromamba create --yes --quiet --prefix $(CURDIR)/$(NEWEST) --channel conda-forge python pip
	$(NEWEST)/bin/python $(INSTALL) $(TEST_TOOLS) msgspec --editable .
	touch $@

# Its other requirements are in .venv already.
$(DEEPSPEED)/ready: .venv/has-dev
	$(BIN)/python $(INSTALL) --no-deps --upgrade --target $(DEEPSPEED) deepspeed einops hjson ninja py-cpuinfo
	touch $@

$(SERVICES)/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(SERVICES) --channel conda-forge seaweedfs

# old/ shadows it with the last release that writes format v2.1.
$(LEROBOT)/has-$(LEROBOT_VERSION):
	rm -rf $(LEROBOT)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(LEROBOT) --channel conda-forge python=3.12 pip "ffmpeg<9"
	$(LEROBOT)/bin/python $(INSTALL) "lerobot[dataset,accelerate-dep]==$(LEROBOT_VERSION)" \
		hypothesis psutil pytest pytest-timeout --editable .
	$(LEROBOT)/bin/python $(INSTALL) --no-deps --upgrade --target $(LEROBOT)/old lerobot==0.3.3 datasets==3.6.0
	touch $@
