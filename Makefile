# `make lab` and `make test` set everything up on first use.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The release that the lessons' outputs and the benchmarks were made with; any from 2.11 on works.
TORCH ?= torch==2.13.0
# A file's tests stay on one worker, so that what they share is set up once.
PYTEST = pytest -n auto --dist loadfile

.PHONY: lab test lint bench lessons docs test-newest test-colab

lab: $(VENV)/installed
	$(BIN)/jupyter lab $(LAB_FLAGS) $(firstword $(sort $(wildcard notebooks/01*.ipynb)))

test: $(VENV)/installed
	$(BIN)/$(PYTEST)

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

# The tests again, on the newest torch that pip gives.
test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --upgrade torch -e ".[test]"
	.venv-newest/bin/$(PYTEST)

# The tests again, on the IPython and widget releases that Colab has.
test-colab:
	$(PYTHON) -m venv .venv-colab
	.venv-colab/bin/pip install "$(TORCH)" -e ".[test]" -c tests/colab-constraints.txt
	.venv-colab/bin/$(PYTEST)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" -e ".[test,lint]"
	touch $@
