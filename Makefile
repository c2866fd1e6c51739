# Every target makes the virtual environment that it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test,lint
BIN = $(VENV)/bin
RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)
INSTALL = --quiet
# The demo and the tests start many processes, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-slow lint

# Here pip shows its progress, and skips compiling thousands of modules that are never imported.
demo: INSTALL = --no-compile
demo: $(VENV)/.installed
	$(BIN)/jdelta train --max-steps 10 --save-steps 0 --output-dir $(RUN)

docs:
	$(PYTHON) docs/make_api.py

test: $(VENV)/.extras
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

test-slow: $(VENV)/.extras
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

lint: $(VENV)/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jdelta needs Python 3.11 or later: set PYTHON")'
	@echo 'Installing jdelta and its dependencies in $(VENV). This happens once.'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(INSTALL) $(PIP_FLAGS) --editable .
	touch $@

$(VENV)/.extras: $(VENV)/.installed
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[$(EXTRAS)]'
	touch $@
