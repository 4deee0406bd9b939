PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick lint bench bench-gpu docs

demo: .venv/.installed
	$(BIN)/python docs/demo.py

test: .venv/.installed
	$(BIN)/pytest -n 2

test-quick: .venv/.installed
	$(BIN)/pytest -n 2 -m "not slow"

bench: .venv/.installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

# With CIFAR-10 as {train,test}/<class>/*, add ARGS="--data DIR" to train the Fast-AT recipe too.
bench-gpu: .venv/.installed
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.speed --device cuda --minutes 6 $(ARGS)

docs: .venv/.installed
	$(BIN)/mkdocs build --strict

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torchattacks pins a 2021 release of requests, which it never imports. Resolving that takes pip minutes.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	$(BIN)/pip install --no-deps "torchattacks>=3.5.1"
	touch $@
