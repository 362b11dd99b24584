# Each target works alone in a fresh clone, and makes its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.14.1

BIN := $(VENV)/bin
# A GPU if there is one. If not, the simulator, given Linux and a CUDA 13 build of torch.
CAN_SIMULATE := import sys, torch; sys.exit(sys.platform != "linux" or torch.cuda.is_available() \
	or not (torch.version.cuda or "").startswith("13."))
SIMULATOR = $(shell $(BIN)/python -c '$(CAN_SIMULATE)' && echo tests/cudasim/run)

.PHONY: demo test test-xla bench bench-xla gpu soak mutants sanitize lint docs

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed-dev
	simulator=$(SIMULATOR); $$simulator $(BIN)/python -m pytest $${simulator:+--require-cuda} $(ARGS)

BENCHMARKS ?= waiting pending pipelines serving embeddings tracing offloading
bench: $(VENV)/.installed-bench
	for name in $(BENCHMARKS); do $(SIMULATOR) $(BIN)/python -m benchmarks.$$name || exit; done
ifeq ($(origin BENCHMARKS),file)
	$(MAKE) bench-xla
endif

# torch_xla needs torch 2.9, which is also the oldest that we support.
XLA := .venv-xla
XLA_PYTHON := LD_LIBRARY_PATH=$(abspath $(XLA))/lib $(XLA)/bin/python # where it finds libpython
test-xla: $(XLA)/.installed
	$(XLA_PYTHON) -m pytest --require-xla -m 'not example' $(ARGS)

bench-xla: $(XLA)/.installed
	$(XLA_PYTHON) -m benchmarks.xla

gpu: $(VENV)/.installed-dev $(VENV)/.installed-bench
	$(SIMULATOR) $(BIN)/python -m benchmarks.gpu

soak mutants: $(VENV)/.installed-dev
	$(SIMULATOR) $(BIN)/python -m tests.$@ $(ARGS)

sanitize:
	mkdir -p build
	for checks in thread address,undefined; do \
		$(CXX) -std=c++17 -O1 -g -fsanitize=$$checks -fno-sanitize-recover=all -pthread -Icsrc \
			tests/native/stress.cpp csrc/lane.cpp csrc/latch.cpp csrc/mailbox.cpp -o build/stress \
		&& timeout 200 build/stress || exit; done

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror csrc/* tests/cudasim/*.h tests/*/*.cpp

docs: $(VENV)/.installed
	$(BIN)/python docs/reference.py

%/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' numpy
	touch $@

.PRECIOUS: %/.torch
SOURCES := pyproject.toml CMakeLists.txt $(wildcard csrc/*)

$(VENV)/.installed: $(VENV)/.torch $(SOURCES)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.torch $(SOURCES)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-bench: $(VENV)/.torch $(SOURCES)
	$(BIN)/pip install --quiet --editable '.[bench]'
	touch $@ $(VENV)/.installed

# $(call small-torch,PYTHON VERSION,TORCH VERSION): conda-forge's CPU build is a fifth of PyPI's size.
small-torch = if command -v micromamba; then \
		micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels \
			--channel conda-forge python=$1 pip 'pytorch=$2=cpu_generic*'; \
	else python$1 -m venv $(@D) && $(@D)/bin/pip install --quiet 'torch==$2'; fi && touch $@

$(XLA)/.torch:
	$(call small-torch,3.12,2.9.*)

.venv-3.13/.torch:
	$(call small-torch,3.13,2.10.*)

$(XLA)/.installed: $(XLA)/.torch $(SOURCES)
	$(XLA)/bin/pip install --quiet torch-xla==2.9.0 --editable '.[dev]'
	touch $@
