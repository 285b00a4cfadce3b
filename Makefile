PYTHON_VERSION := $(file <.python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: install demo test lint bench

install: .venv/installed

# An environment that another Python version made is replaced.
.venv/installed: pyproject.toml .python-version
	@$(PYTHON) -V 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).' || { echo \
	  'Python $(PYTHON_VERSION) is missing: run `uv python install $(PYTHON_VERSION)`, or set PYTHON to its path.' >&2; exit 1; }
	$(BIN)/python -V 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).' || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --upgrade --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/lottery search demo

# DATA is the directory of tomato leaf images. SHORT=1 runs one seed, not three.
DATA ?= data/tomato64
bench: install
	$(BIN)/python -m benchmarks.comparison "$$DATA" $(if $(SHORT),--short)
	$(BIN)/python -m benchmarks.throughput "$$DATA" $(if $(SHORT),--short)
bench: export DATA := $(DATA)

test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
