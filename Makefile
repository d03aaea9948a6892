# VENV     a Python environment to reuse, such as one that already has PyTorch; .venv then links to it
# TARGETS  the vector targets to build kernels for, such as AVX2; by default all for this architecture
# JOBS     how many files to compile at once
# ARGS     passed on to the demo, to pytest, to the whole-model benchmark or to the GPU check
VENV ?=
TARGETS ?=
JOBS ?= $(shell nproc)
ARGS ?=

BUILD := build/dev
PYTHON := $(CURDIR)/.venv/bin/python
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: setup environment configure build device demo test test-full test-every-kernel gpu-kit gpu-check bench lint
.NOTPARALLEL:

setup: environment build device

environment:
	@VENV="$(VENV)" scripts/setup.sh

configure:
	@scripts/configure.sh $(BUILD) $(TARGETS)

build: configure
	@cmake --build $(BUILD) -j $(JOBS) --target _native
	@scripts/place-libraries.sh $(BUILD)

device: build
	@$(PYTHON) -m torch_weft build-device >/dev/null

demo: environment build
	@$(PYTHON) bench/demo.py $(ARGS)

test: setup
	cmake --build $(BUILD) -j $(JOBS) --target weft_tests weft_api_tests weft_examples weft_run_exported
	JOBS=$(JOBS) scripts/run-shards.sh $(BUILD)/tests/cpp/weft_tests --gtest_brief=1
	$(BUILD)/tests/cpp/weft_api_tests --gtest_brief=1
	$(PYTHON) -m pytest -q $(ARGS)

test-full: export WEFT_TEST_FULL := 1
test-full: test test-every-kernel
	for sizes in "32 256 2048" "128 2048 32768"; do \
	  WEFT_TEST_CACHES="$$sizes" JOBS=$(JOBS) env -u WEFT_TEST_FULL \
	    scripts/run-shards.sh $(BUILD)/tests/cpp/weft_tests --gtest_brief=1 || exit; \
	done
	scripts/test-oclgrind.sh $(BUILD)/tests/cpp/weft_tests
	scripts/test-engine-full.sh
	scripts/test-install.sh
	WEFT_DEVICES=opencl,cpu $(BUILD)/tests/cpp/weft_api_tests --gtest_brief=1 --gtest_filter='*EveryDevice*'
	scripts/test-cpp-install.sh
	$(BUILD)/examples/weft_example_fashion_mnist

test-every-kernel: export WEFT_TEST_GPU_OPS ?= all
test-every-kernel: environment configure
	cmake --build $(BUILD) -j $(JOBS) --target weft_tests
	$(BUILD)/tests/cpp/weft_tests --gtest_brief=1 --gtest_filter='Nvrtc.*EveryOp'
	JOBS=$(JOBS) scripts/run-shards.sh $(BUILD)/tests/cpp/weft_tests --gtest_brief=1 --gtest_filter='*EveryOpOnGpu*'

gpu-kit: environment
	scripts/gather-gpu-kit.sh

# It installs nothing, so where there is no .venv it takes the Python that is there.
gpu-check:
	@PYTHONPATH=bench $(or $(wildcard $(PYTHON)),python3) -m gpu_check --jobs $(JOBS) $(ARGS)

bench: setup
	$(PYTHON) bench/models.py $(ARGS)
	$(PYTHON) bench/programs.py
	$(PYTHON) bench/device_overhead.py
	WEFT_DEVICES=opencl $(PYTHON) bench/fused_chain.py
	$(PYTHON) bench/single_ops.py
	$(PYTHON) bench/fashion_step.py
	cmake --build $(BUILD) --target weft_composite_backward
	$(BUILD)/bench/weft_composite_backward

lint: environment build
	@scripts/apt-install.sh git clang-format clang-tidy
	git ls-files -z --cached --others --exclude-standard '*.cpp' '*.h' | xargs -0 clang-format --dry-run --Werror
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	$(PYTHON) scripts/tidy.py $(BUILD) --jobs $(JOBS)
