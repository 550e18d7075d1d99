PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
NOTEBOOKS ?= notebooks

# The venv is installed without bytecode, so each process would compile JAX and Flax again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test mutants lint notebooks docs

demo: $(VENV)/.demo
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/.test
	$(BIN)/pytest -n auto --dist loadfile

# Mutation testing, which takes up to about an hour and is not in CI. It puts a seeded sample of
# small faults into a copy of the package, one at a time, and lists those that survive. Each gets
# 30 CPU-seconds of the tests that reach its line; one that outlasts them counts as a survivor.
# Until the package changes, a second run tries only the survivors, on new or changed tests.
# For example: make mutants MUTANTS="symoptax/_core --sample 50 --seed 1"
mutants: $(VENV)/.mutants
	$(BIN)/python -m tests.mutation $(MUTANTS)

lint: $(VENV)/.lint $(VENV)/.flax
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(VENV)/.notebooks
	ls $(NOTEBOOKS)/*.ipynb | PATH="$(abspath $(BIN)):$$PATH" xargs -P 2 -n 1 jupyter execute --inplace --timeout 120

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict --config-file .mkdocs.yml

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
