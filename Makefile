PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

# For test-slow: only files that can hold such a test are imported. The longest go first, so the workers end together.
LONGEST = tests/flare/test_canary.py tests/flare/test_deployment.py tests/engines/test_hf_engines.py \
	tests/privacy/test_private_training.py tests/launch/test_long_runs.py tests/flare/test_faults.py
SLOW_FILES = $(LONGEST) $(filter-out $(LONGEST),$(sort $(shell grep -rlw slow tests --include 'test_*.py')))

# For test-gpu and bench-gpu; see docs/gpu.md. With GPU_PYTHON they install nothing, so they need no network.
DEVICE = cuda
WORKERS = 4
TIME_LIMIT = $(if $(filter cpu,$(DEVICE)),3600,450)
GPU_NEEDS = $(if $(GPU_PYTHON),,install)
GPU_RUN = env PYTHONUNBUFFERED=1 PYTHONPATH="$(CURDIR)/custom$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(GPU_PYTHON),$(BIN)/python)

# For gpu-wheels and test-gpu-offline: what the GPU tests need beyond a usual image of torch and the scientific libraries.
HOST_PYTHON_VERSION = 3.12
HOST_PLATFORMS = $(foreach glibc,2_28 2_17,--platform manylinux_$(glibc)_x86_64) --platform manylinux2014_x86_64
HOST_LACKS = nvflare cryptography cffi pycparser hjson pydantic pydantic-core annotated-types typing-inspection \
	typing-extensions platformdirs pooch tomli-w tomlkit threadpoolctl chardet pydicom opacus lifelines autograd
HOST_LACKS_UNBUILT = deepspeed pyhocon autograd-gamma
HOST_PACKAGES = $(CURDIR)/wheels/installed

.PHONY: install lock docs demo bytecode test test-slow test-all test-gpu bench-gpu gpu-wheels test-gpu-offline lint

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-deps --requirement requirements.lock
	$(BIN)/pip install --no-deps --editable .
	$(BIN)/pip check
	touch $@

# Keeps each pin that pyproject.toml still allows. ARGS=--upgrade moves all, and ARGS="--upgrade-package NAME" one.
lock:
	tools=$$(mktemp -d) && trap 'rm -rf "$$tools"' EXIT && $(PYTHON) -m venv "$$tools" && \
	"$$tools/bin/pip" install --quiet 'uv~=0.14.0' && \
	"$$tools/bin/uv" pip compile pyproject.toml --extra dev --universal --python-version 3.11 --quiet \
		--annotation-style line --custom-compile-command 'make lock' --output-file requirements.lock $(ARGS)

docs: install
	$(BIN)/python docs/make_reference.py

demo: install
	$(BIN)/sitefold run jobs/digits_ddp

# Else, under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile Sitefold again.
bytecode: install
	$(BIN)/python -m compileall -q custom/sitefold

test: bytecode
	$(PYTEST) -m 'not slow and not lengthy'

test-slow: bytecode
	$(PYTEST) --no-loadscope-reorder -m 'slow and not lengthy' $(SLOW_FILES)

test-all: test test-slow
	$(PYTEST) -m lengthy

# Interrupted, pytest still prints the failures so far.
test-gpu: $(GPU_NEEDS)
	timeout --foreground --verbose --signal INT --kill-after 20 $(TIME_LIMIT) $(GPU_RUN) -m pytest tests/gpu \
		--gpu-tests-on $(DEVICE) --numprocesses $(WORKERS) --dist loadgroup --tb short --durations 10 $(ARGS)

bench-gpu: $(GPU_NEEDS)
	$(GPU_RUN) benchmarks/gpu.py --device $(DEVICE) --seconds $(TIME_LIMIT) $(ARGS)

gpu-wheels:
	rm -f wheels/*.whl
	$(PYTHON) -m pip download --quiet --no-deps --constraint requirements.lock --dest wheels --only-binary :all: \
		--python-version $(HOST_PYTHON_VERSION) $(HOST_PLATFORMS) $(HOST_LACKS) $(ALSO)
	$(PYTHON) -m pip wheel --quiet --no-deps --constraint requirements.lock --wheel-dir wheels $(HOST_LACKS_UNBUILT)
	du -ch wheels/*.whl | tail -1

# The host's own packages stay as they are. The benchmark runs even if a test fails.
test-gpu-offline:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target "$(HOST_PACKAGES)" wheels/*.whl
	PYTHONPATH="$(HOST_PACKAGES)" $(MAKE) --keep-going GPU_PYTHON=$(PYTHON) $(or $(ONLY),test-gpu bench-gpu)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
