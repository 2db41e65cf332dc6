PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

# For test-gpu and bench-gpu; see docs/gpu.md. With GPU_PYTHON they install nothing, so they need no network.
DEVICE = cuda
WORKERS = 4
TIME_LIMIT = $(if $(filter cpu,$(DEVICE)),3600,450)
GPU_NEEDS = $(if $(GPU_PYTHON),,install)
GPU_RUN = env PYTHONUNBUFFERED=1 PYTHONPATH="$(CURDIR)/custom$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(GPU_PYTHON),$(BIN)/python)

.PHONY: install lock docs demo test test-slow test-all test-gpu bench-gpu lint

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

test: install
	$(PYTEST) -m 'not slow and not lengthy'

test-slow: install
	$(PYTEST) -m 'slow and not lengthy'

test-all: test test-slow
	$(PYTEST) -m lengthy

# Interrupted, pytest still prints the failures so far.
test-gpu: $(GPU_NEEDS)
	timeout --foreground --verbose --signal INT --kill-after 20 $(TIME_LIMIT) $(GPU_RUN) -m pytest tests/gpu \
		--gpu-tests-on $(DEVICE) --numprocesses $(WORKERS) --dist loadgroup --tb short --durations 10 $(ARGS)

bench-gpu: $(GPU_NEEDS)
	$(GPU_RUN) benchmarks/gpu.py --device $(DEVICE) --seconds $(TIME_LIMIT) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
