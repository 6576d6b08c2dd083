# Each target works alone on a fresh clone. Pass flags as ARGS: make serve ARGS="--port 9000"
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The install is editable, so only a change to the metadata or to compiled code calls for another.
BUILD_INPUTS := pyproject.toml constraints.txt setup.py src/baton/__init__.py \
	$(shell find kernels/cpu -type f ! -name '*.py' ! -name '*.pyc' ! -name '*.so')

.PHONY: install serve test lint

install: $(INSTALLED)

serve: install
	@exec $(BIN)/baton serve $(ARGS)

# Tests of one file share servers, and spend much of their time waiting for them.
# The slowest few are left out: make test ARGS="-m slow"
test: install
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "not slow" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Baton needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv .venv

$(INSTALLED): $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt --editable '.[test,cuda]'
	@touch $@
