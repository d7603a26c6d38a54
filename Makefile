# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
OPENCV4 := .venv/opencv4

.PHONY: demo test lint benchmark

demo: .venv/demo.done
	$(BIN)/cvdnn-onnx demo

# Everything on this CPU and OpenCV 5; then OpenCV 4; then the kernels at the two narrower vector widths, and with Arm's registers.
test: lint .venv/test.done
	$(BIN)/pytest -q -n auto
	PYTHONPATH=$(OPENCV4) $(BIN)/pytest -q -n auto tests/opencv
	if grep -qs avx2 /proc/cpuinfo; then \
		NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma $(BIN)/pytest -q -n auto tests/kernels; fi
	NUMBA_CPU_NAME=generic $(BIN)/pytest -q -n auto tests/kernels
	NUMBA_CPU_NAME=generic TEST_VECTOR_REGISTERS=32 $(BIN)/pytest -q -n auto tests/kernels/test_gemm.py

lint: .venv/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make benchmark MODELS=folder` adds whole networks, start-up and memory, and `ZOO=folder` more networks.
benchmark: .venv/benchmark.done
	$(BIN)/python benchmarks/compare.py $(if $(MODELS),--models $(MODELS)) $(if $(ZOO),--zoo $(ZOO))

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.done: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[headless]"
	touch $@

.venv/test.done: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[test]"
	$(BIN)/pip install -q --upgrade --no-deps --target $(OPENCV4) "opencv-python-headless>=4.12,<5"
	touch $@

.venv/benchmark.done: .venv/test.done
	$(BIN)/pip install -q torch==2.13.0 matplotlib
	$(BIN)/pip install -q --no-deps ncnn pnnx MNN
	touch $@
