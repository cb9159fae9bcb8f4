# Needs make and any Python 3. It fetches uv, which finds or fetches the Python in .python-version.
PYTHON ?= python3
UV := $(or $(shell command -v uv),$(CURDIR)/.tools/bin/uv)
BIN := .venv/bin
# Twice the cores, since the tests often wait.
WORKERS ?= $(shell echo $$((2 * $$(getconf _NPROCESSORS_ONLN)))) --maxprocesses 8
# The tests start hundreds of interpreters, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
LOCK := --quiet --python-platform linux --python-version 3.12 --generate-hashes --no-header --no-annotate

.PHONY: demo install test test-slow test-long soak bad-input controls canary large-bodies fuzz lint format benchmark wheel lock docs

demo: install
	@$(BIN)/egress-broker demo

install: .venv/installed

test: install
	$(BIN)/pytest -q -n $(WORKERS) -m "not slow"

test-slow: install
	$(BIN)/pytest -q -n $(WORKERS) -m slow

test-long: soak bad-input controls canary large-bodies

# A forked broker would share the memory that these measure.
soak bad-input large-bodies: export EGRESS_TEST_FRESH = 1

soak bad-input controls: install
	$(BIN)/pytest -qs tests/long/test_$(subst -,_,$@).py

# That one test expects no PYTHONPATH, which is how the tap gets in.
canary: install
	$(BIN)/pytest -q -n $(WORKERS) -p tests.canary -k "not refuses_to_start_where_it_cannot_protect"

large-bodies: install
	EGRESS_TEST_MIB=2048 $(BIN)/pytest -q tests/proxy/test_streaming.py -k slow_reader

fuzz: install
	$(UV) pip install --quiet --python .venv atheris==3.1.0
	$(BIN)/python -m tests.fuzz $(FUZZ)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

benchmark: install
	$(BIN)/python -m benchmarks

wheel: install
	$(BIN)/hatchling build --target wheel

docs: install
	$(BIN)/egress-broker codes --format markdown > docs/codes.md
	$(BIN)/egress-broker schema > policies/policy.schema.json
	$(BIN)/egress-broker host --openapi > docs/openapi.json

lock: | $(UV)
	$(UV) pip compile $(LOCK) pyproject.toml --all-extras -o requirements/runtime.txt
	$(UV) pip compile $(LOCK) --group build -o requirements/build.txt
	$(UV) pip compile $(LOCK) --group dev -c requirements/runtime.txt -c requirements/build.txt -o requirements/dev.txt

.venv/installed: pyproject.toml $(wildcard requirements/*.txt) | $(UV)
	$(UV) venv --quiet --allow-existing .venv
	$(UV) pip sync --quiet --python .venv --compile-bytecode --require-hashes requirements/*.txt
	$(UV) pip install --quiet --python .venv --no-deps --no-build-isolation --editable .
	@touch $@

# From /, so that a version manager does not look for the Python in .python-version yet.
$(CURDIR)/.tools/bin/uv:
	cd / && if $(PYTHON) -m pip --version >/dev/null 2>&1; \
	then $(PYTHON) -m pip install --quiet --upgrade --target "$(CURDIR)/.tools" uv; \
	else $(PYTHON) -m venv "$(CURDIR)/.tools" && "$(CURDIR)/.tools/bin/pip" install --quiet uv; fi
