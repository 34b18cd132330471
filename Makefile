# Each target makes the virtual environment that it needs. PYTHON picks the interpreter for a new
# one, and VENV its folder.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-gpu-code notebooks docs lint bench bench-gpu clean
.PRECIOUS: $(VENV)/.has-%

# make demo TEXT=my_book.txt trains on a file of your own; add ENCODING=cp1252 if it is not UTF-8.
demo: export ENCODING_FLAG = ENCODING=
demo: $(VENV)/.has-examples
	$(BIN)/python -m examples.train_gpt $(if $(TEXT),"$(TEXT)") $(if $(ENCODING),--encoding "$(ENCODING)")

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

# Compiles steps for GPUs, and needs none. XLA's GPU compiler takes 6 GB, and makes JAX complain
# on a machine with no GPU, so it gets an environment of its own.
test-gpu-code:
	$(MAKE) $(VENV)-cuda/.has-test-gpu-code VENV=$(VENV)-cuda
	JAX_PLATFORMS=cpu $(VENV)-cuda/bin/python -m pytest -q tests/gpu_code

# Runs the notebooks and changes no file. make notebooks REFRESH=1 stores their new outputs;
# USED_KERNEL=1 starts JAX with one device first, and runs every cell twice.
notebooks: $(VENV)/.has-notebooks
	$(BIN)/python notebooks/run.py $(if $(REFRESH),--refresh) $(if $(USED_KERNEL),--used-kernel)

# Builds the manual in build/site. A broken link or docstring fails it.
docs: $(VENV)/.has-docs
	$(BIN)/python -m mkdocs build

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.step_time

# Install JAX for your GPU first: make .venv/bin/python && .venv/bin/pip install "jax[cuda13]"
bench-gpu: $(VENV)/.has-examples
	$(BIN)/python -m benchmarks.gpu

clean:
	rm -rf $(VENV) $(VENV)-cuda build dist .*_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
