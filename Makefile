# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
OPENCV4 := .venv/opencv4
ARM := $(CURDIR)/.venv/arm
CONDA := micromamba create -q -y --override-channels -c conda-forge
PIP_INSTALL := pip install -q --root-user-action=ignore
PYTEST := hypothesis pytest pytest-xdist
HOST_PYTHON = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_python_version())")
KERNEL_TESTS := tests/cpu tests/jit/test_vectors.py
OLDEST_PYTHON := 3.11
NEWEST_PYTHON := 3.15
MODELS ?= .benchmark

.PHONY: demo test test-arm test-oldest test-newest lint benchmark benchmark-models

demo: .venv/demo.done
	$(BIN)/cvdnn-onnx demo

# Everything on this CPU and OpenCV 5; then OpenCV 4; then half of the kernels' cases at the two narrower
# vector widths, and with Arm's registers.
test: lint .venv/test.done
	$(BIN)/pytest -q -n auto
	PYTHONPATH=$(OPENCV4) $(BIN)/pytest -q -n auto tests/opencv
	if grep -qs avx2 /proc/cpuinfo; then \
		CVDNN_CPU=avx2 $(BIN)/pytest -q -n auto --sample 2 $(KERNEL_TESTS); fi
	NUMBA_CPU_NAME=generic $(BIN)/pytest -q -n auto --sample 2 $(KERNEL_TESTS)
	NUMBA_CPU_NAME=generic TEST_VECTOR_REGISTERS=32 $(BIN)/pytest -q -n auto --sample 2 \
		tests/cpu/test_gemm.py tests/cpu/test_channels_last.py

# On an emulated Neoverse N1. The next three targets need micromamba, and this one x86-64 Linux.
test-arm: .venv/arm.done
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 scripts/arm_python.sh -m pytest -q -p xdist -n auto --sample 12 $(KERNEL_TESTS)

# Every test, on a part of its cases: with the oldest versions that pyproject.toml admits, and on the newest Python.
test-oldest: .venv/oldest.done
	.venv/oldest/bin/pytest -q -n auto --sample 10 --ignore tests/fuzz

test-newest: .venv/newest.done
	.venv/newest/bin/pytest -q -n auto --sample 10 --ignore tests/fuzz --ignore tests/importer/test_expansions.py

lint: .venv/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the models, times PARTS (all, if empty), and rewrites the docs' tables and chart. Linux only.
benchmark: benchmark-models
	$(BIN)/python benchmarks/compare.py --folder $(MODELS) $(PARTS)
	$(BIN)/python benchmarks/report.py --folder $(MODELS)

benchmark-models: .venv/benchmark.done
	$(BIN)/python benchmarks/build.py --folder $(MODELS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.done: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[headless]"
	touch $@

.venv/test.done: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[test]"
	$(BIN)/pip install -q --upgrade --no-deps --target $(OPENCV4) "opencv-python-headless>=4.12,<5"
	touch $@

.venv/benchmark.done: Makefile .venv/test.done
	$(BIN)/pip install -q torch==2.13.0 transformers==5.27.1 matplotlib
	$(BIN)/pip install -q --no-deps ncnn pnnx MNN rapidocr==3.10.0
	touch $@

# The emulated Python has the host's version, so that the host can write its bytecode, which is much quicker.
.venv/arm.done: pyproject.toml | $(BIN)/python
	rm -rf $(ARM)
	$(CONDA) -p $(ARM)/qemu qemu-execve-aarch64
	$(CONDA) -p $(ARM)/python --platform linux-aarch64 libstdcxx python=$(HOST_PYTHON)
	$(BIN)/pip install -q --upgrade --target $(ARM)/python/lib/python$(HOST_PYTHON)/site-packages --only-binary=:all: \
		$(foreach glibc,17 24 26 27 28,--platform manylinux_2_$(glibc)_aarch64) --platform manylinux2014_aarch64 \
		$$($(BIN)/python scripts/requirements.py) $(PYTEST)
	$(BIN)/python -m compileall -q -x 'test/|tests/|lib2to3' $(ARM)/python/lib/python$(HOST_PYTHON)
	touch $@

.venv/oldest.done: pyproject.toml | $(BIN)/python
	rm -rf .venv/oldest
	$(CONDA) -p $(CURDIR)/.venv/oldest python=$(OLDEST_PYTHON) pip
	.venv/oldest/bin/$(PIP_INSTALL) -e . $$($(BIN)/python scripts/requirements.py --oldest) \
		"opencv-python-headless<5" onnxruntime $(PYTEST)
	touch $@

# onnxruntime has no wheel for it yet, so the tests that compare with it are skipped.
.venv/newest.done: pyproject.toml | $(BIN)/python
	rm -rf .venv/newest
	$(CONDA) -p $(CURDIR)/.venv/newest python=$(NEWEST_PYTHON) pip
	.venv/newest/bin/$(PIP_INSTALL) -e ".[headless]" $(PYTEST)
	touch $@
