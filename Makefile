# Each target works alone in a fresh clone, and makes its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.14.1
JOBS ?= logical # how many processes run the tests

BIN := $(VENV)/bin
# $(call install,VENV): with USE_UV=1, uv installs all but torch, several times as fast as pip.
install = $(if $(USE_UV),$1/bin/pip install --quiet uv && $1/bin/uv pip install --python $1/bin/python,\
	$1/bin/pip install) --quiet
# A GPU if there is one. If not, the simulator, given Linux and a CUDA 12 or 13 build of torch.
CAN_SIMULATE := import sys, torch; sys.exit(sys.platform != "linux" or torch.cuda.is_available() \
	or not (torch.version.cuda or "").startswith(("12.", "13.")))
SIMULATOR = $(shell $(BIN)/python -c '$(CAN_SIMULATE)' && echo tests/cudasim/run)

.PHONY: demo test test-all test-xla test-oldest bench bench-xla gpu soak mutants sanitize sanitize-python lint docs

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# The examples download models and start many processes. A later -m in ARGS replaces this one.
SELECTION := -m 'not example'
TEST = simulator=$(SIMULATOR); \
	$$simulator $(BIN)/python -m pytest -n $(JOBS) --dist worksteal $${simulator:+--require-cuda} $(SELECTION) $(ARGS)
test: $(VENV)/.installed-dev
	$(TEST)

test-all: SELECTION := --all
test-all: test

BENCHMARKS ?= waiting defaults pending transfers pipelines loading training composing serving batching streams tokens embeddings tracing offloading
bench: export CUDASIM_HOLLOW_COPIES := 1
bench: $(VENV)/.installed-bench
	for name in $(BENCHMARKS); do \
		$(SIMULATOR) $(BIN)/python -m benchmarks.$$name || exit; done
ifeq ($(origin BENCHMARKS),file)
	$(MAKE) bench-xla
endif

# torch_xla needs torch 2.9, which is also the oldest that we support.
XLA := .venv-xla
XLA_PYTHON := LD_LIBRARY_PATH=$(abspath $(XLA))/lib $(XLA)/bin/python # where it finds libpython
test-xla: $(XLA)/.installed
	$(XLA_PYTHON) -m pytest --all --require-xla -m 'not example' $(ARGS)

test-oldest: BIN := $(XLA)/bin
test-oldest: export LD_LIBRARY_PATH := $(abspath $(XLA))/lib
test-oldest: $(XLA)/.installed
	$(TEST)

bench-xla: $(XLA)/.installed
	$(XLA_PYTHON) -m benchmarks.xla

gpu: $(VENV)/.installed-dev $(VENV)/.installed-bench
	$(SIMULATOR) $(BIN)/python -m benchmarks.gpu $(ARGS)

soak mutants: $(VENV)/.installed-dev
	$(SIMULATOR) $(BIN)/python -m tests.$@ $(ARGS)

sanitize:
	mkdir -p build
	for checks in thread address,undefined; do \
		$(CXX) -std=c++17 -O0 -g1 -fsanitize=$$checks -fno-sanitize-recover=all -pthread -Icsrc \
			tests/native/*.cpp csrc/sync/*.cpp -o build/stress \
		&& timeout 200 build/stress || exit; done

# The tests that reach csrc/python and csrc/cuda, on a core with AddressSanitizer and UBSan.
SANITIZED := build/sanitized
SANITIZED_TESTS ?= tests/transfers tests/trees/test_nests.py tests/trees/test_moving.py \
	tests/waiting/test_ready.py tests/waiting/test_loops.py tests/base/test_interrupts.py \
	tests/workers/test_sleeping.py tests/pipeline/test_pipeline_stages.py \
	tests/pipeline/test_pipeline_epochs.py tests/soak/test_soak.py::test_churn
sanitize-python: $(SANITIZED)/.installed
	tests/native/sanitized/run $(SANITIZED) $(SIMULATOR) $(BIN)/python -m pytest \
		$(SANITIZED_TESTS) $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror csrc/*/* tests/*/*.h tests/*/*.cpp

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build

%/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' numpy
	touch $@

.PRECIOUS: %/.torch
SOURCES := pyproject.toml CMakeLists.txt $(wildcard csrc/*/*)

$(VENV)/.installed: $(VENV)/.torch $(SOURCES)
	$(call install,$(VENV)) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.torch $(SOURCES)
	$(call install,$(VENV)) --editable '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-bench: $(VENV)/.torch $(SOURCES)
	$(call install,$(VENV)) --editable '.[bench]'
	touch $@ $(VENV)/.installed

$(SANITIZED)/.installed: $(SOURCES) | $(VENV)/.installed-dev
	CXXFLAGS='-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all' $(BIN)/pip install \
		--quiet --no-deps --upgrade --target $(@D) --config-settings cmake.build-type=None .
	touch $@

conda = micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels -c conda-forge

# $(call small-torch,PYTHON VERSION,TORCH VERSION): conda-forge's CPU build is a fifth of PyPI's size.
small-torch = if command -v micromamba; then \
		$(conda) python=$1 pip 'pytorch=$2=cpu_generic*'; \
	else python$1 -m venv $(@D) && $(@D)/bin/pip install --quiet 'torch==$2'; fi && touch $@

$(XLA)/.python:
	if command -v micromamba; then $(conda) python=3.12 pip; else python3.12 -m venv $(XLA); fi
	touch $@

.venv-3.13/.torch:
	$(call small-torch,3.13,2.10.*)

.venv-3.14/.torch:
	$(call small-torch,3.14,2.10.*)

$(XLA)/.installed: $(XLA)/.python $(SOURCES)
	$(call install,$(XLA)) 'torch==2.9.*' torch-xla==2.9.0 --editable '.[dev]'
	touch $@
