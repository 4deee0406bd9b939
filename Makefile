PYTHON ?= python3
BIN := .venv/bin
# The tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-extended test-floors lint bench bench-curve bench-gpu docs

demo: .venv/.installed
	$(BIN)/python docs/demo.py

test: .venv/.installed
	$(BIN)/pytest -n 2 --dist worksteal -m "not extended"

# Adds Slurm, the browser, LaTeX, the wheel, the notebook and fuzzing.
test-all: .venv/.installed
	$(BIN)/pytest -n 2 --dist worksteal

test-extended: .venv/.installed
	$(BIN)/pytest -n 2 --dist worksteal -m extended

# The oldest versions that pyproject.toml admits. Several have no build for a Python newer than 3.11.
test-floors: .venv-floors/.installed
	.venv-floors/bin/pytest -n 2 --cold

bench: .venv-peers/.installed
	PYTHONPATH=.venv-peers $(BIN)/python -m benchmarks.speed $(ARGS)

bench-curve: .venv-peers/.installed
	PYTHONPATH=.venv-peers $(BIN)/python benchmarks/curve.py $(ARGS)

bench-gpu: .venv/.installed
	$(BIN)/python -m benchmarks.gpu $(ARGS)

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

# The other libraries of the benchmarks stay out of .venv, and share its torch.
.venv-peers/.installed: .venv/.installed
	$(BIN)/pip install --upgrade --no-deps --target .venv-peers foolbox==3.3.4 eagerpy GitPython gitdb smmap adv-lib==0.2.8 \
		adversarial-robustness-toolbox==1.20.1 six secml-torch==1.5
	touch $@

.venv-floors/.installed: pyproject.toml constraints-floors.txt
	$(PYTHON) -m venv .venv-floors
	.venv-floors/bin/pip install -c constraints-floors.txt -e ".[test]"
	.venv-floors/bin/pip install --no-deps "torchattacks==3.5.1"
	touch $@
