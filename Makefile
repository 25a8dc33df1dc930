# Everything is set up in .venv/ and built in build/dev/.

PYTHON ?= python3
MODEL ?= openai-community/gpt2
PROMPT ?= The best way to split a large model across two devices is

# With a GPU, build for it alone. Without one, CUDA=ON compiles the CUDA code all the same.
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
CUDA ?= $(if $(HAS_GPU),AUTO,OFF)
WERROR ?= OFF
# OFF compiles the kernels in a third of the time, for a build that never runs them.
OPTIMISE_CUDA ?= ON
NVCC_12 ?= $(CURDIR)/.venv/cuda12/bin/nvcc
# glibc 2.35 and its libstdc++, the first with all that g++ 12 uses. `make wheel` fails on a system that needs more.
WHEEL_PLATFORM ?= manylinux_2_35_$(shell uname -m)
# pip, or uv, which takes a third of the time but reads none of pip's settings.
INSTALLER ?= pip
JOBS ?= $(shell nproc)
# Tests may skip for want of these. `pytest --help` explains them.
MAY_LACK ?= $(if $(HAS_GPU),,gpu) hosts hub peers port samples simd transformers

BIN := $(CURDIR)/.venv/bin
BUILD := build/dev
PYTEST = pytest -q -n $(JOBS) --maxprocesses 8 --dist loadfile --may-lack "$(MAY_LACK)"
# The flag with which the given nvcc optimises least. Older ones have none.
unoptimised = $$($(1) --help | grep -qe -Ofc && echo -Ofc=max)
NATIVE_SOURCES = $(shell find src include examples tests/cpp -name '*.cpp' -o -name '*.hpp' -o -name '*.cu' -o -name '*.cuh')
# transformers 4 cannot build the opt-bare case, nor import GPT-BigCode beside a current PyTorch.
OLDEST_TESTS ?= --each-value -k "(compat or families or test_encoders.py or init_inference or unedited or installed_too \
  or test_chat_markup or test_prompts or test_stored_forms or test_wrappers) \
  and not opt-bare and not bigcode"

export PATH := $(BIN):$(PATH)
export MODEL PROMPT
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
export CCACHE_DEPEND ?= 1
endif
ifdef HAS_GPU
export CUDAARCHS ?= native
endif

.PHONY: run test test-cpp test-python test-oldest test-package gpu pascal wheel lint includes format build build-cpp-tests clean

run: build
	shardwise generate "$$MODEL" "$$PROMPT" --tp 2 $(if $(HAS_GPU),--device cuda:0) --max-new-tokens 100 --top-p 0.9

test: test-cpp test-python

test-cpp: build-cpp-tests
	$(BUILD)/shardwise_tests --gtest_brief=1
	$(BUILD)/shardwise_thread_tests --gtest_brief=1
	MAY_LACK="$(MAY_LACK)" $(BUILD)/shardwise_op_tests --gtest_brief=1

test-python: build .venv/.test
	$(PYTEST) -m "not whole_gpu"
	$(if $(HAS_GPU),$(PYTEST) -n 0 -m whole_gpu)

# The tests that lean on transformers' internals, with the oldest release that is supported.
test-oldest: build .venv/.test .venv/oldest/.done
	PYTHONPATH=$(CURDIR)/.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p pytest_timeout -p xdist.plugin \
	  $(OLDEST_TESTS)

# The chart needs matplotlib.
gpu: build .venv/.test
	pip install --quiet matplotlib
	scripts/gpu_check.sh

# Compiles the CUDA code for sm_61, which takes CUDA 12. Nothing runs the result, so it is not optimised.
pascal: .venv/.base $(NVCC_12)
	CUDACXX=$(NVCC_12) CUDAARCHS=61-real cmake -S . -B build/pascal -G Ninja --log-level=WARNING \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CUDA_FLAGS="$(call unoptimised,$(NVCC_12))" \
	  -DPython_EXECUTABLE=$(BIN)/python -DSHARDWISE_CUDA=ON -DSHARDWISE_WERROR=$(WERROR)
	cmake --build build/pascal --parallel $(JOBS) --target shardwise_cuda

# The sdist, and from it the wheel for every card from Pascal on, in dist/.
wheel: .venv/.package $(NVCC_12)
	env -u CUDAARCHS CUDACXX=$(NVCC_12) python -m build --outdir build/dist --config-setting cmake.define.SHARDWISE_CUDA=ON
	auditwheel repair --plat $(WHEEL_PLATFORM) --only-plat --wheel-dir dist build/dist/*.whl
	mv build/dist/*.tar.gz dist/ && rm -r build/dist

# ROUTES picks among checkout, wheel, sdist, git and a wheel's path.
test-package: .venv/.package
	scripts/package_check.sh $(ROUTES)

lint: build .venv/.lint
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(NATIVE_SOURCES)
	python scripts/check_layers.py src
	$(CONFIGURE) -B build/lint -DSHARDWISE_TESTS=ON -DSHARDWISE_UNITY=ON
	python scripts/tidy.py build/lint

includes: build
	$(CONFIGURE) -B build/lint -DSHARDWISE_TESTS=ON -DSHARDWISE_UNITY=ON
	python scripts/tidy.py build/lint --alone

format: .venv/.lint
	ruff check --fix-only .
	ruff format .
	clang-format -i $(NATIVE_SOURCES)

CONFIGURE = cmake -S . -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python -DSHARDWISE_PYTHON=ON \
  -Dnanobind_DIR="$$(python -m nanobind --cmake_dir)" -DSHARDWISE_CUDA=$(CUDA) -DSHARDWISE_WERROR=$(WERROR) \
  -DCMAKE_CUDA_FLAGS="$(CUDAFLAGS)$(if $(filter OFF,$(OPTIMISE_CUDA)), $(call unoptimised,$(or $(CUDACXX),nvcc)))"

# Builds the extension into python/shardwise, where the editable install finds it.
build: .venv/.base
	$(CONFIGURE) -B $(BUILD) -DSHARDWISE_TESTS=OFF
	cmake --build $(BUILD) --parallel $(JOBS)
	cmake --install $(BUILD) --prefix python --component python >/dev/null

build-cpp-tests: build
	$(CONFIGURE) -B $(BUILD) -DSHARDWISE_TESTS=ON
	cmake --build $(BUILD) --parallel $(JOBS)

# Few of PyTorch's modules are ever imported, so leave their bytecode to Python, unless it may write none.
LAZY_BYTECODE := $(if $(PYTHONDONTWRITEBYTECODE),,--no-compile)
INSTALL_pip := $(BIN)/pip install --quiet --no-warn-conflicts $(LAZY_BYTECODE)
INSTALL_uv := $(BIN)/uv pip install --quiet --python $(BIN)/python $(if $(LAZY_BYTECODE),,--compile-bytecode)
INSTALL := $(INSTALL_$(INSTALLER))
EDITABLE := --no-build-isolation --config-settings wheel.cmake=false --editable

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip uv
	$(INSTALL) cmake ninja nanobind nlohmann-json==3.12.0 scikit-build-core
	$(INSTALL) $(EDITABLE) .
	touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.base
	$(INSTALL) $(EDITABLE) ".[$*]"
	touch $@

.venv/.package: .venv/.base
	$(INSTALL) auditwheel build patchelf
	touch $@

.venv/oldest/.done: .venv/.base
	$(INSTALL) --upgrade --target $(@D) "transformers==4.57.*"
	touch $@

$(CURDIR)/.venv/cuda12/bin/nvcc: | .venv/.base
	@command -v micromamba >/dev/null || { echo "install micromamba, or set NVCC_12 to CUDA 12's nvcc" >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/cuda12 --channel conda-forge \
	  cuda-nvcc-impl=12.9 cuda-cudart-static=12.9 libcublas-dev=12.9

clean:
	rm -rf build dist python/shardwise/_core.*
