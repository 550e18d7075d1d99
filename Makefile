PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
NOTEBOOKS ?= notebooks

.PHONY: demo test lint notebooks docs

demo: $(VENV)/.demo
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/.test
	$(BIN)/pytest -n auto --dist loadfile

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
