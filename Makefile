# `make lab` and `make test` set everything up on first use.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The release that the lessons' outputs and the benchmarks were made with; any from 2.11 on works.
TORCH ?= torch==2.13.0

.PHONY: lab test lint bench lessons docs test-colab

lab: $(VENV)/installed
	$(BIN)/jupyter lab $(LAB_FLAGS) $(firstword $(sort $(wildcard notebooks/01*.ipynb)))

test: $(VENV)/installed
	$(BIN)/pytest

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed
	$(BIN)/python benchmarks/run.py

# Runs the lessons again and stores their outputs.
lessons: $(VENV)/installed
	$(BIN)/python notebooks/refresh.py

docs: $(VENV)/installed
	$(BIN)/python docs/make_pictures.py
	$(BIN)/python docs/make_errors.py

# The tests again, on the IPython and widget releases that Colab has.
test-colab:
	$(PYTHON) -m venv .venv-colab
	.venv-colab/bin/pip install "$(TORCH)" -e ".[test]" -c tests/colab-constraints.txt
	.venv-colab/bin/pytest

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" -e ".[test,lint]"
	touch $@
