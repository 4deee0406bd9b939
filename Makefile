PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick lint

demo: .venv/.installed
	$(BIN)/python docs/demo.py

test: .venv/.installed
	$(BIN)/pytest -n 2

test-quick: .venv/.installed
	$(BIN)/pytest -n 2 -m "not slow"

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
