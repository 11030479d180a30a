# Each target sets up what it needs in .venv. That takes Python 3.11 or later (with venv and headers) and a C++17 compiler.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct
PROMPT ?= Write a Python function that checks whether a number is prime, and explain how it works.

BIN := .venv/bin
PIP := $(BIN)/pip --disable-pip-version-check --quiet
TORCH := torch==2.13.0
# Tests compare drafts with these. What they pin would replace transformers, so they come without it.
ORACLES := dflash==0.1.0 speculators==0.9.0
# An editable install lists the packages once, so a new one means installing again.
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc -type f) $(shell find src -name __init__.py)

.PHONY: run test wheel-check sanitize gpu-check lint install dev clean

run: install
	$(BIN)/tokenleap run $(MODEL) "$(PROMPT)" --quant q4_0 --temperature 0 --max-tokens 200 --show-drafts
	@echo
	$(BIN)/tokenleap bench $(MODEL) --quant q4_0 --limit 1 --max-tokens 96

test: lint
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

wheel-check: dev
	tests/check-wheel

sanitize: dev
	tests/native/sanitize

# It has an environment of its own, since the one for tests holds a torch without CUDA.
DEVICE ?= cuda
GPU_BIN := .venv/gpu/bin
gpu-check: .venv/gpu/installed
	TOKENLEAP_TEST_DEVICE=$(DEVICE) $(GPU_BIN)/pytest -q $(patsubst %,tests/test_%.py,families mtp block_formats torch_backend)
	$(GPU_BIN)/python benchmarks/full_size.py --device $(DEVICE)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed
dev: .venv/installed .venv/dev-installed

.venv/build-tools:
	$(PYTHON) -m venv .venv
	$(PIP) install scikit-build-core "nanobind<4" cmake ninja
	touch $@

.venv/installed: .venv/build-tools $(SOURCES)
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) install --no-build-isolation --editable .
	touch $@

# On Linux the usual torch brings gigabytes of CUDA. Take a CPU build: one that pip can already see, else PyTorch's own.
.venv/dev-installed: pyproject.toml | .venv/installed
	if [ "$$(uname)" = Linux ]; then \
	  $(PIP) install "$(TORCH)+cpu" 2>/dev/null || $(PIP) install "$(TORCH)" --index-url https://download.pytorch.org/whl/cpu; \
	fi
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) install --no-build-isolation --editable ".[dev]"
	$(PIP) install --no-deps $(ORACLES)
	touch $@

.venv/gpu/installed: $(SOURCES)
	$(PYTHON) -m venv .venv/gpu
	$(GPU_BIN)/pip install --editable ".[dev]" --config-settings build-dir=.venv/gpu/build
	$(GPU_BIN)/pip install --no-deps $(ORACLES)
	touch $@

clean:
	rm -rf .venv build dist
