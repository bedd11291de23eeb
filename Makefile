PYTHON ?= python3
VENV ?= .venv
# Extra requirements for pip, such as the oldest supported versions.
PINS ?=
# The extras that `make test` installs, separated by commas.
TEST_EXTRAS ?= test,test-models
# The target that the emulator's tier compiles for, and its share of the value tests; 1 is all.
ARCH ?= sm_90
SAMPLE ?= 0.04
# pytest -k expressions that narrow the interpreter's tier and the compiled one.
VALUE_TESTS ?=
COMPILED_TESTS ?=
BIN := $(VENV)/bin
# Not "auto": each worker holds its own copy of torch, and on a GPU its own context.
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist=worksteal
succeeds = $(BIN)/python -c "$(1)" 2>/dev/null

.PHONY: install demo test emulate lint bench gpt2

install: $(VENV)/.has-$(TEST_EXTRAS)

demo: $(VENV)/.has-test
	@$(BIN)/python docs/examples/demo.py

test: install emulate
	$(PYTEST) --tier=interpreter -k "$(VALUE_TESTS)"
	if $(call succeeds,import triton); then $(PYTEST) --tier=compiled -k "$(COMPILED_TESTS)"; fi
	if $(call succeeds,import torch; assert torch.cuda.is_available()); then $(PYTEST) --tier=gpu; fi

emulate: install
	if $(call succeeds,import triton); then $(PYTEST) --tier=emulator --arch=$(ARCH) --sample=$(SAMPLE); fi

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-peers,plots,transformers
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.report

gpt2: $(VENV)/.has-transformers
	$(BIN)/python docs/examples/gpt2_mlp.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with the extras that the target names, and again whenever pyproject.toml changes.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	@echo "Installing triton_ops[$*] into $(VENV); the first time takes a few minutes."
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[$*]" $(PINS)
	@touch $@
