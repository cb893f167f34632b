# Each target makes its own virtual environment, and needs only Python and pip.
PYTHON ?= python3
VENV ?= .venv
TESTS ?= not slow
BIN = $(VENV)/bin

.PHONY: demo test lint docs compare bench

demo: $(VENV)/has-sklearn
	$(BIN)/python -m fastbp
	@echo
	$(BIN)/python examples/digits.py

# Two processes on two cores: BLAS threads would only spin against each other.
test: $(VENV)/has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 -m "$(TESTS)" $(PYTEST_FLAGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/has-docs
	$(BIN)/python -m mkdocs build --strict
	@echo "The manual starts at site/index.html"

# The backends against one another. For your own network: make compare FLAGS="--layers 54 64 7"
compare: $(VENV)/has-plot
	$(BIN)/python -m benchmarks.compare --no-peers $(FLAGS)

# This one installs PyTorch and JAX, which are large.
bench: $(VENV)/has-peers
	$(BIN)/python -m benchmarks.compare $(FLAGS)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
