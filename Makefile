# VENV     a Python environment to reuse, such as one that already has PyTorch; .venv then links to it
# TARGETS  the vector targets to build kernels for, such as AVX2; by default all for this architecture
# JOBS     how many files to compile at once
# ARGS     passed on to the demo, to pytest, to the whole-model benchmark or to the GPU check
# STAGES   those of test-full to run; by default all that have not yet passed on these files
# FOR      the Python that the wheel is for; by default .venv's. From 3.12 on, the wheel serves later ones too
VENV ?=
TARGETS ?=
JOBS ?= $(shell nproc 2>/dev/null || sysctl -n hw.ncpu)
ARGS ?=
STAGES ?=
FOR ?= .venv/bin/python

BUILD := build/dev
PYTHON := $(CURDIR)/.venv/bin/python
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: setup environment configure build device demo test-programs test test-full test-every-kernel test-cuda-emulated gpu-kit gpu-check
.PHONY: wheel cross-macos cross-macos-quick check-macos bench lint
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

test-programs: setup
	cmake --build $(BUILD) -j $(JOBS) --target weft_tests weft_cuda_emulator weft_api_tests weft_examples weft_run_exported

test: test-programs
	JOBS=$(JOBS) scripts/run-shards.sh $(BUILD)/tests/cpp/weft_tests --gtest_brief=1
	$(BUILD)/tests/cpp/weft_api_tests --gtest_brief=1
	$(PYTHON) -m pytest -q $(ARGS)

test-full: test-programs
	JOBS=$(JOBS) scripts/test-full.sh $(STAGES)

test-every-kernel: export WEFT_TEST_GPU_OPS ?= all
test-every-kernel: environment configure
	cmake --build $(BUILD) -j $(JOBS) --target weft_tests
	$(BUILD)/tests/cpp/weft_tests --gtest_brief=1 --gtest_filter='Nvrtc.*EveryOp'
	JOBS=$(JOBS) scripts/run-shards.sh $(BUILD)/tests/cpp/weft_tests --gtest_brief=1 --gtest_filter='*EveryOpOnGpu*'

test-cuda-emulated: test-programs
	JOBS=$(JOBS) scripts/test-cuda-emulated.sh $(BUILD)

gpu-kit: environment
	scripts/gather-gpu-kit.sh

# It installs nothing, so where there is no .venv it takes the Python that is there.
gpu-check:
	@PYTHONPATH=bench $(or $(wildcard $(PYTHON)),python3) -m gpu_check --jobs $(JOBS) $(ARGS)

wheel: environment
	rm -f dist/torch_weft-*.whl
	scripts/build-wheel.sh "$(FOR)" dist

cross-macos: environment
	JOBS=$(JOBS) scripts/cross-macos.sh

cross-macos-quick: environment
	JOBS=$(JOBS) scripts/cross-macos.sh quick

check-macos:
	JOBS=$(JOBS) scripts/check-macos.sh

bench: setup
	$(PYTHON) bench/models.py $(ARGS)
	$(PYTHON) bench/serving.py
	$(PYTHON) bench/lora.py
	$(PYTHON) bench/programs.py
	$(PYTHON) bench/training.py
	$(PYTHON) bench/device_overhead.py
	WEFT_DEVICES=opencl $(PYTHON) bench/fused_chain.py
	$(PYTHON) bench/single_ops.py
	$(PYTHON) bench/fashion_step.py
	cmake --build $(BUILD) --target weft_composite_backward weft_micro_kernels
	$(BUILD)/bench/weft_composite_backward
	$(BUILD)/bench/weft_micro_kernels
	$(PYTHON) bench/scaling.py
	$(PYTHON) bench/thread_model.py

lint: environment build
	@scripts/apt-install.sh git clang-format clang-tidy
	git ls-files -z --cached --others --exclude-standard '*.cpp' '*.h' | xargs -0 clang-format --dry-run --Werror
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	$(PYTHON) scripts/tidy.py $(BUILD) --jobs $(JOBS)
