# Every target makes the virtual environment that it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test,lint
ENGINES_VENV ?= .venv-engines
BIN = $(VENV)/bin
RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)
PYTEST = $(BIN)/pytest --numprocesses 2 --dist worksteal
QUIET = --quiet
# Most of the modules that pip would compile are never imported. Python compiles the others, and
# must keep them, since the demo and the tests start many processes.
INSTALL = $(BIN)/pip install --no-compile $(QUIET) $(PIP_FLAGS)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-slow test-all test-engines lint

demo: QUIET =
demo: $(VENV)/.installed
	$(BIN)/jdelta train --max-steps 3 --eval-on-start --save-steps 0 --output-dir $(RUN)

docs:
	$(PYTHON) docs/make_api.py

test: $(VENV)/.extras
	$(PYTEST) -m 'not slow'

test-slow: $(VENV)/.extras
	$(PYTEST) -m slow

test-all: $(VENV)/.extras
	$(PYTEST)

test-engines: $(ENGINES_VENV)/.engines
	$(ENGINES_VENV)/bin/pytest --confcutdir tests/engines tests/engines

lint: $(VENV)/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pip that comes with Python 3.11 takes more than twice as long as a current one.
$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jdelta needs Python 3.11 or later: set PYTHON")'
	@echo 'Installing jdelta and its dependencies in $(VENV). This happens once.'
	$(PYTHON) -m venv --upgrade-deps $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.extras: $(VENV)/.installed
	$(INSTALL) --editable '.[$(EXTRAS)]'
	touch $@

# vLLM's own requirements come to many gigabytes, so the list has only those that are imported.
# uv unpacks those in half the time that pip takes.
$(ENGINES_VENV)/.engines: pyproject.toml .ci/requirements-engines.txt
	$(PYTHON) -m venv $(ENGINES_VENV)
	$(ENGINES_VENV)/bin/pip install --quiet --no-compile torch==2.13.0 uv==0.14.0
	$(ENGINES_VENV)/bin/uv pip install --quiet --python $(ENGINES_VENV) --no-deps \
		--requirement .ci/requirements-engines.txt --editable .
	touch $@
