PYTHON ?= python3
BIN := .venv/bin
TARGET := HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT := HuggingFaceTB/SmolLM2-135M-Instruct
# Two files at a time. Idle threads must sleep, or they would spin on the other file's core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile

.PHONY: demo test test-slow lint bench

demo: .venv/.installed
	$(BIN)/specfx generate $(TARGET) --draft $(DRAFT) --max-new-tokens 200 \
		--prompt "Write a Python function that checks whether a number is prime."

test: .venv/.installed-dev .torch-npu/.installed
	$(PYTEST)

test-slow: .venv/.installed-dev .torch-npu/.installed .venv-speculators/.installed
	$(PYTEST) -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed
	$(BIN)/specfx bench $(TARGET) --draft $(DRAFT) --dtype bfloat16
	$(BIN)/python benchmarks/linear.py

# It needs an older transformers than ours. Its torchvision, unused, may not load with a CPU torch.
.venv-speculators/.installed:
	$(PYTHON) -m venv .venv-speculators
	.venv-speculators/bin/python -m pip install --no-compile speculators==0.9.0 $$(grep ^torch= constraints.txt)
	.venv-speculators/bin/python -m pip uninstall -y torchvision torchaudio
	touch $@

# Tests read its schemas and meta functions. On the import path, without CANN, it would break torch.
.torch-npu/.installed: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --no-compile --upgrade --target .torch-npu \
		--platform manylinux_2_28_x86_64 --python-version 3.11 torch-npu==2.13.0
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@ .venv/.installed
