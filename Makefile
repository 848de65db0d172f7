VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
SYSTEM_PYTHON ?= python3
CLANG ?= clang++-19
# mlx-cuda takes MLX's CUDA build.
MLX_EXTRA ?= mlx
FUZZ_SECONDS ?= 1800
CLANG_FORMAT ?= clang-format-19
# Version 22 passes over system headers, and takes a third of the time. Ubuntu 24.04 lacks it.
CLANG_TIDY ?= clang-tidy-$(shell apt-cache show clang-tidy-22 > /dev/null 2>&1 && echo 22 || echo 19)

ifeq ($(shell uname),Darwin)
BUILD_PACKAGES := ccache flatbuffers googletest graphviz highway xxhash
else
BUILD_PACKAGES := g++ ccache flatbuffers-compiler libflatbuffers-dev libgmock-dev libhwy-dev \
  libxxhash-dev graphviz
endif
LINT_PACKAGES = clang-format-19 $(notdir $(CLANG_TIDY))
SANITIZER_PACKAGES := clang-19 libclang-rt-19-dev llvm-19

BIN := $(abspath $(VENV))/bin
PYTHON := $(BIN)/python
export PATH := $(BIN):$(PATH)
export PYTHONPATH := $(CURDIR)/python
export CCACHE_BASEDIR := $(CURDIR)

CPP_FILES = $(shell git ls-files '*.h' '*.cpp' '*.cuh')
# The flatc that the build uses. ExecuTorch puts another on the PATH.
FLATC = $(shell sed -n 's/^FLATC:FILEPATH=//p' $(BUILD)/CMakeCache.txt)

.PHONY: system-packages build test test-slow lint format demo bench opinfo kernels architectures families \
  operator-docs conformance bench-array-api bench-language bench-operators dist test-install \
  bench-int8 check-macos check-mlx test-mlx bench-mlx fuzz tsan soak fuzz-api bench-embedding \
  test-other-gpus

build: $(BUILD)/build.ninja
	$(BIN)/cmake --build $(BUILD) -j $(JOBS)
	$(BIN)/cmake --install $(BUILD) --prefix python > /dev/null

system-packages:
	@scripts/system-packages.sh $(BUILD_PACKAGES)

$(BIN)/uv:
	@$(SYSTEM_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
	  || { echo "Envoi needs Python 3.11 or later: name one with SYSTEM_PYTHON=..."; exit 1; }
	@$(SYSTEM_PYTHON) -c 'import ensurepip' 2> /dev/null || scripts/system-packages.sh python3-venv
	@$(SYSTEM_PYTHON) -c 'import os, sysconfig; os.stat(sysconfig.get_config_h_filename())' \
	  2> /dev/null || scripts/system-packages.sh python3-dev
	$(SYSTEM_PYTHON) -m venv $(VENV)
	$(PYTHON) -m pip install --quiet uv

# Only Envoi's metadata is installed, for its entry points. The .pth file finds this checkout's code.
$(VENV)/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(PYTHON) -r pyproject.toml --group dev \
	  --extra export --extra executorch --extra language --extra serve --extra $(MLX_EXTRA)
	$(BIN)/uv pip install --quiet --python $(PYTHON) --no-deps --reinstall . \
	  -C wheel.cmake=false -C 'wheel.exclude=envoi/*'
	echo $(dir $(realpath $(VENV)))python \
	  > $$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/envoi.pth
	touch $@

$(BUILD)/build.ninja: | system-packages $(VENV)/installed
	$(BIN)/cmake -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE=$(PYTHON) -DENVOI_PYTHON=ON \
	  -DENVOI_TESTS=ON -DENVOI_WERROR=ON -DCMAKE_CXX_COMPILER_LAUNCHER=$$(command -v ccache) \
	  $(CMAKE_FLAGS)

test: build
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure -j $(JOBS)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n $(JOBS) --dist loadfile $(ARGS)

test-slow: build
	@scripts/system-packages.sh espeak-ng
	$(PYTHON) -m pytest -m slow $(ARGS)
	GTEST_ALSO_RUN_DISABLED_TESTS=1 GTEST_FILTER='*.DISABLED_*' \
	  $(BIN)/ctest --test-dir $(BUILD) --output-on-failure

# Each is another mix of features and shared memory.
PLAN_FOR ?= 8.0 8.6 8.9 10.0 12.0

test-other-gpus: build
	scripts/test-other-gpus.sh $(BUILD) '$(PLAN_FOR)' -n $(JOBS) $(ARGS)

test-install: build
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PYTHON) -m pytest -m install tests/install $(ARGS)

# Few enough for a GPU on which MLX takes seconds to compile each kernel.
MLX_TESTS := \
  tests/operators/test_founding.py tests/operators/test_complex.py \
  tests/operators/test_control_flow.py tests/operators/test_indexing.py::test_sizes_from_data \
  tests/operators/test_indexing.py::test_python_floats_have_double_precision \
  tests/devices/test_mlx.py tests/devices/test_mlx_decoding.py \
  tests/devices/test_convolution_locality.py tests/devices/test_language_kernels.py \
  tests/devices/test_paged_attention.py tests/front_end/test_state.py \
  tests/devices/test_experts.py tests/devices/test_recurrence.py tests/devices/test_number_formats.py \
  tests/language/test_engine.py tests/language/test_families.py tests/language/test_structures.py \
  tests/test_models.py::test_matches_pytorch

test-mlx: build
	ENVOI_TEST_DEVICES=mlx OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n $(JOBS) -k mlx \
	  -m 'not slow and not executorch' $(MLX_TESTS) $(ARGS)

bench-mlx: build
	$(BIN)/uv pip install --quiet --python $(PYTHON) --group bench-mlx
	$(PYTHON) -m benchmarks.beside_mlx_lm $(ARGS)

check-mlx:
	$(MAKE) test-mlx
	$(MAKE) bench-mlx

# The core and the cpu device alone.
$(BUILD)/fuzz/build.ninja: SANITIZERS := address,undefined,fuzzer-no-link
$(BUILD)/tsan/build.ninja: SANITIZERS := thread
$(BUILD)/fuzz/build.ninja $(BUILD)/tsan/build.ninja: | system-packages $(VENV)/installed
	@scripts/system-packages.sh $(SANITIZER_PACKAGES)
	$(BIN)/cmake -S . -B $(@D) -G Ninja -DCMAKE_CXX_COMPILER=$(CLANG) -DENVOI_SANITIZE=$(SANITIZERS) \
	  -DENVOI_TESTS=ON -DENVOI_CUDA=OFF -DENVOI_MLX=OFF -DENVOI_EXECUTORCH=OFF \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=$$(command -v ccache)

fuzz: $(BUILD)/fuzz/build.ninja
	$(BIN)/cmake --build $(BUILD)/fuzz -j $(JOBS) --target envoi_fuzz
	mkdir -p $(BUILD)/fuzz/corpus
	cp tests/fixtures/*/*.envoi $(BUILD)/fuzz/corpus
	$(BUILD)/fuzz/tests/fuzz/envoi_fuzz $(BUILD)/fuzz/corpus -artifact_prefix=$(BUILD)/fuzz/ \
	  -max_total_time=$(FUZZ_SECONDS) -max_len=32768 -len_control=0 -timeout=120 \
	  -entropic_scale_per_exec_time=1 -print_final_stats=1 $(ARGS)

tsan: $(BUILD)/tsan/build.ninja
	$(BIN)/cmake --build $(BUILD)/tsan -j $(JOBS) --target envoi_tests envoi_cpu
	$(BUILD)/tsan/tests/cpp/envoi_tests $(ARGS)

soak: build
	PYTHONPATH=$(PYTHONPATH):$(CURDIR)/tests $(PYTHON) tests/server/soak.py $(ARGS)

fuzz-api: build
	PYTHONPATH=$(PYTHONPATH):$(CURDIR)/tests $(PYTHON) tests/server/fuzz_api.py $(ARGS)

check-macos: | system-packages $(VENV)/installed
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/check-macos.sh $(BUILD)/macos

dist: | system-packages $(BIN)/uv
	$(BIN)/uv build

lint: build
	@scripts/system-packages.sh $(LINT_PACKAGES)
	scripts/check-schema.sh $(FLATC)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	@echo $(CLANG_FORMAT); $(CLANG_FORMAT) --dry-run --Werror $(CPP_FILES)
	run-$(CLANG_TIDY) -quiet -j $(JOBS) -p $(BUILD) '^$(CURDIR)/(src|tests)/' '/Unity/'

format: | $(VENV)/installed
	@scripts/system-packages.sh $(LINT_PACKAGES)
	$(BIN)/ruff format
	@echo $(CLANG_FORMAT); $(CLANG_FORMAT) -i $(CPP_FILES)

demo: build
	$(PYTHON) examples/classify.py $(ARGS)

$(VENV)/peers-installed: $(VENV)/installed
	$(BIN)/uv pip install --quiet --python $(PYTHON) --group bench
	touch $@

bench: build $(VENV)/peers-installed
	$(PYTHON) -m benchmarks $(ARGS)

opinfo: build
	$(PYTHON) tests/opinfo_sweep.py --results $(BUILD)/opinfo.jsonl $(ARGS)

kernels: build
	@PYTHONPATH=$(PYTHONPATH):$(CURDIR) $(PYTHON) tests/compare_kernels.py $(BUILD) $(ARGS)

families: build
	$(PYTHON) tests/family_sweep.py $(ARGS)

architectures: build
	$(PYTHON) -m pytest -m slow tests/test_architectures.py $(ARGS)

operator-docs: build
	cd tests && $(PYTHON) -m support.operator_docs

conformance: build
	@test -n "$(SUITE)" || { echo "usage: make conformance SUITE=path/to/array-api-tests"; exit 2; }
	$(PYTHON) tests/array_api/conformance.py $(SUITE) $(ARGS)

bench-language: build $(VENV)/peers-installed
	@test -n "$(LLAMA_CPP)" || { echo "usage: make bench-language LLAMA_CPP=path/to/bin"; exit 2; }
	$(PYTHON) -m benchmarks.language $(LLAMA_CPP) $(ARGS)

bench-int8: build $(VENV)/peers-installed
	$(PYTHON) -m benchmarks.int8 $(ARGS)

# The ONNX and OpenVINO backends of sentence-transformers need an older transformers.
$(BUILD)/embedding/peers: | $(VENV)/installed
	$(BIN)/uv venv --quiet --python $(PYTHON) $@
	$(BIN)/uv pip install --quiet --python $@/bin/python 'sentence-transformers[onnx,openvino]'

bench-embedding: build $(BUILD)/embedding/peers
	@test -n "$(TEXT)" || { echo "usage: make bench-embedding TEXT=wikitext-2/test.txt"; exit 2; }
	$(PYTHON) -m benchmarks.embedding $(TEXT) $(ARGS) --folder $(BUILD)/embedding \
	  --peer-python $(BUILD)/embedding/peers/bin/python

bench-array-api: build
	$(PYTHON) -m benchmarks.array_api $(ARGS)

bench-operators: build
	$(PYTHON) -m benchmarks.operators $(ARGS)
