PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The extra for the installed driver; empty without one. GPUs before sm_75 need CUDA 12.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', ' 'NR == 1 && $$1 + 0 > 0 { print (($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cu13" : "cu12") }')
CUDA := $(CUDA)
# The tests emulate a GPU where there is none, and need the bindings and NVRTC for that.
# Where there is one, they and the benchmark also need CuPy.
TEST_CUDA := $(or $(CUDA),cu13)
# A second environment has CUDA 12 and Google Colab's older packages.
VENV_CU12 ?= $(VENV)-cu12
TESTS_CU12 ?= tests/ptx/test_linking*.py tests/cuda/test_dlpack.py tests/jit/test_loops.py \
	tests/cuda/test_runtime.py
# A third has a CPU build of PyTorch from conda-forge, as PyPI's for Linux brings gigabytes of CUDA.
VENV_TORCH ?= $(VENV)-torch
# Work stealing keeps neighbouring tests, which share fixtures and kernels, in one process.
PYTEST_FLAGS := -q -n auto --maxprocesses 8 --dist worksteal

# Arguments for `make bench`, such as "targets" or "--quick", and the files that `make report` publishes.
BENCH ?=
RESULTS ?= build/performance.json

.PHONY: demo test test-main test-beside types test-cu12 test-torch bench report clean

demo: $(VENV)/installed-$(CUDA)
	$(BIN)/python docs/examples/demo.py
	mkdir -p build
	$(BIN)/python docs/examples/orbits.py > build/orbits.csv
	$(BIN)/ptxexpr search build/orbits.csv --target period --plot search.png

# compileall spares the tests' many subprocesses that work, even if Python may not write bytecode.
test: $(VENV)/installed-dev-$(TEST_CUDA)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/python -m compileall -q ptxexpr benchmarks
	$(MAKE) -j2 test-main test-beside

test-main: $(VENV)/installed-dev-$(TEST_CUDA)
	$(BIN)/pytest $(PYTEST_FLAGS)

# These take the cores that the main suite leaves idle, and print when they have ended.
test-beside:
	@output=$$(nice $(MAKE) types test-cu12 test-torch 2>&1); status=$$?; printf '%s\n' "$$output"; exit $$status

types: $(VENV)/installed-dev-$(TEST_CUDA)
	$(BIN)/mypy --strict

test-cu12: $(VENV_CU12)/installed
	$(VENV_CU12)/bin/pytest $(PYTEST_FLAGS) $(TESTS_CU12)

test-torch: $(VENV_TORCH)/installed
	$(VENV_TORCH)/bin/python -m pytest -q -m "not gpu" tests/integrations/test_torch.py

bench: $(VENV)/installed-dev-$(TEST_CUDA)
	$(BIN)/python -m benchmarks $(BENCH)

report: $(VENV)/installed-dev-$(TEST_CUDA)
	$(BIN)/python -m benchmarks.report $(RESULTS) --out docs/performance.json

clean:
	rm -rf $(VENV) $(VENV_CU12) $(VENV_TORCH) build dist search.png .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-$(CUDA): pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[demo$(CUDA:%=,%)]"
	touch $@

$(VENV)/installed-dev-$(TEST_CUDA): pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev,$(TEST_CUDA)]" $(CUDA:cu%="cupy-cuda%x[ctk]") \
		$(if $(filter cu12,$(TEST_CUDA)),nvidia-nvjitlink-cu12)
	touch $@

$(VENV_CU12)/installed: pyproject.toml tests/requirements-cu12.txt
	$(PYTHON) -m venv $(VENV_CU12)
	$(VENV_CU12)/bin/pip install -q -e ".[cu12]" -r tests/requirements-cu12.txt
	$(VENV_CU12)/bin/pip check
	touch $@

$(VENV_TORCH)/bin/python: tests/conda_torch.py | $(BIN)/python
	rm -rf $(VENV_TORCH) build/rattler
	$(BIN)/pip install -q --target build/rattler "py-rattler>=0.30,<0.31"
	PYTHONPATH=build/rattler $(BIN)/python tests/conda_torch.py $(abspath $(VENV_TORCH))
	touch $@

$(VENV_TORCH)/installed: pyproject.toml $(VENV_TORCH)/bin/python
	$(VENV_TORCH)/bin/python -m pip install -q --root-user-action ignore -e . cuda-bindings pytest scipy
	$(VENV_TORCH)/bin/python -c "import torch"
	touch $@
