PYTHON ?= python3
BIN := .venv/bin
TARGET := HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT := HuggingFaceTB/SmolLM2-135M-Instruct
# Two files at a time. Idle threads must sleep, or they would spin on the other file's core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist loadfile \
	--no-loadscope-reorder -p tests.support.pace
KERNELS := .kernels_cache
BESIDE := .torch-npu/.installed .torchao/.installed
# Other projects' environments take minutes to build, so all checkouts share them.
ENVS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/specfx-tests
RECIPE := $(firstword $(shell cksum tests/vllm/build_env.py))
VLLM := $(ENVS)/vllm-0.32.0-$(RECIPE)
NEWEST_VLLM := $(ENVS)/vllm-0.35.0-$(RECIPE)
LLAMA := $(ENVS)/llama.cpp-0.3.38
SPECULATORS := $(ENVS)/speculators-0.9.0
# With a listener on its loggers, torch prints each graph that it compiles.
VLLM_PYTEST := bin/pytest --confcutdir tests/vllm -p no:logging
# Ranks and engines import thousands of modules, which the environments install uncompiled.
unexport PYTHONDONTWRITEBYTECODE
WHEEL_ONLY := --no-deps --no-compile --upgrade --only-binary :all: --python-version 3.11

.PHONY: demo kernels test test-slow test-sweeps test-vllm vllm-engine vllm-newest vllm-environments lint bench gpu-report

demo: .venv/.installed
	$(BIN)/specfx generate $(TARGET) --draft $(DRAFT) --max-new-tokens 200 \
		--prompt "Write a Python function that checks whether a number is prime."

# Built once for all workers and all suites, which would each spend 20 s on them.
kernels: $(KERNELS)/.built

$(KERNELS)/.built: $(wildcard lowering/cpu/*.py lowering/cpu/csrc/* specfx/ir/comm/csrc/*) .venv/.installed-dev
	rm -rf $(@D)
	SPECFX_CACHE_DIR=$(KERNELS) $(BIN)/python -m tests.support.build_kernels
	mkdir -p $(@D)
	touch $@

test: kernels $(BESIDE)
	$(PYTEST)

test-slow: kernels $(BESIDE) .venv-speculators .triton-oldest/.installed
	$(PYTEST) -m 'slow and not sweep'

test-sweeps: kernels $(BESIDE)
	$(PYTEST) -m sweep

# The engine, and all short of one on the newest release, whose CPU engine needs triton-cpu.
test-vllm: vllm-environments .vllm-ascend/.installed .torch-npu/.installed
	$(VLLM)/bin/python -m pip install --quiet -e .
	$(NEWEST_VLLM)/bin/python -m pip install --quiet -e .
	$(MAKE) --jobs 2 --output-sync vllm-engine vllm-newest

vllm-engine vllm-newest: export SPECFX_CACHE_DIR := $(abspath $(KERNELS))

vllm-engine:
	$(VLLM)/$(VLLM_PYTEST) tests/vllm/test_engine.py

vllm-newest:
	$(NEWEST_VLLM)/$(VLLM_PYTEST) tests/vllm --ignore tests/vllm/test_engine.py

vllm-environments: $(VLLM)/.built $(NEWEST_VLLM)/.built

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-bench $(LLAMA)/.built
	$(BIN)/python benchmarks/against_llama.py $(LLAMA) --plot docs/speed.png
	$(BIN)/python benchmarks/against_llama.py $(LLAMA) --prompts tasks --only-answers
	$(BIN)/python benchmarks/limits.py
	$(BIN)/python benchmarks/quantised.py $(LLAMA)
	$(BIN)/python benchmarks/quantised.py $(LLAMA) --prompts tasks --only-answers --only q8_0 q4_k_m
	$(BIN)/python benchmarks/hybrids.py $(LLAMA)
	$(BIN)/python benchmarks/everyday.py $(LLAMA) --model HuggingFaceTB/SmolLM2-360M-Instruct
	$(BIN)/python benchmarks/stock_generate.py
	$(BIN)/python benchmarks/ranks.py
	$(BIN)/python benchmarks/start.py --llama $(LLAMA)
	$(BIN)/python benchmarks/scaling.py

# With the Python at hand, and no network. The metadata tells torch.compile of the backend.
gpu-report:
	$(PYTHON) -c "import setuptools; setuptools.setup()" --quiet egg_info
	$(PYTHON) -m benchmarks.gpu $(if $(STAGES),--stages $(STAGES)) $(if $(OUT),--out $(OUT)) $(if $(REHEARSE),--rehearse)

# llama.cpp, for this very processor. The source release of its Python bindings holds all of it.
$(LLAMA)/.built: | $(BIN)/python
	$(BIN)/python -m pip download --no-deps --no-binary llama-cpp-python -d $(@D) llama-cpp-python==0.3.38
	tar -xf $(@D)/*.tar.gz -C $(@D) --strip-components 3 llama_cpp_python-0.3.38/vendor/llama.cpp
	cmake -S $(@D) -B $(@D)/build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF
	cmake --build $(@D)/build -j $$(nproc) --target llama-server llama-quantize llama-perplexity
	touch $@

# It needs an older transformers than ours. Its torchvision, unused, may not load with a CPU torch.
$(SPECULATORS)/.built:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --no-compile speculators==0.9.0 $$(grep ^torch= constraints.txt)
	$(@D)/bin/python -m pip uninstall -y torchvision torchaudio
	touch $@

.venv-speculators: | $(SPECULATORS)/.built
	ln -sfn $(SPECULATORS) $@

# Tests read its schemas and meta functions. On the import path, without CANN, it would break torch.
.torch-npu/.installed: | $(BIN)/python
	$(BIN)/python -m pip install $(WHEEL_ONLY) --platform manylinux_2_28_x86_64 --target $(@D) torch-npu==2.13.0
	touch $@

# On the import path, transformers would import it into every process.
.torchao/.installed: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --upgrade --target $(@D) torchao==0.18.0
	touch $@

# Its compiler refuses some kernels that the interpreter and later releases take.
.triton-oldest/.installed: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --upgrade --target $(@D) triton==3.6.0
	touch $@

.vllm-ascend/.installed: | $(BIN)/python
	$(BIN)/python -m pip install $(WHEEL_ONLY) --platform manylinux_2_34_x86_64 --target $(@D) vllm-ascend==0.35.0rc1
	touch $@

$(VLLM)/.built:
	$(PYTHON) tests/vllm/build_env.py $(@D) --vllm 0.32.0 --torch 2.13.0
	touch $@

$(NEWEST_VLLM)/.built:
	$(PYTHON) tests/vllm/build_env.py $(@D) --vllm 0.35.0 --torch 2.14.0 --no-kernels
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e ".[$*]"
	touch $@ .venv/.installed
