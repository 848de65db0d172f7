VENV ?= .venv
BUILD ?= build
export PATH := $(abspath $(VENV))/bin:$(PATH)
PYTHON := $(abspath $(VENV))/bin/python
export PYTHONPATH := $(CURDIR)/python
export CCACHE_BASEDIR := $(CURDIR)

.PHONY: build demo bench

$(BUILD)/build.ninja:
	cmake -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE=$(PYTHON) -DENVOI_TESTS=ON -DENVOI_WERROR=ON \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=ccache $(CMAKE_FLAGS)

build: $(BUILD)/build.ninja
	cmake --build $(BUILD) -j 2
	cmake --install $(BUILD) --prefix python > /dev/null

demo: build
	$(PYTHON) examples/classify.py $(ARGS)

bench: build
	$(PYTHON) -m benchmarks $(ARGS)
