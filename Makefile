PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(shell for p in python$(PYTHON_VERSION) python3 "$$(uv python find $(PYTHON_VERSION) 2>/dev/null)"; \
	do "$$p" --version 2>/dev/null | grep -qF ' $(PYTHON_VERSION).' && echo "$$p" && break; done)
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --build-constraint constraints.txt

.PHONY: install demo test test-fast test-slow lint docs reference bench bench-sensors constraints

install: .venv/.installed

REQUIRE_PYTHON = $(if $(PYTHON),,$(error Python $(PYTHON_VERSION) is not on the PATH. \
	Install it with `uv python install $(PYTHON_VERSION)`, or run `make PYTHON=/path/to/python`))

.venv/.installed: pyproject.toml constraints.txt .python-version
	$(REQUIRE_PYTHON)
	@$(BIN)/python --version 2>/dev/null | grep -qF ' $(PYTHON_VERSION).' || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt pip
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@

# Pins the latest release of every library, from a new environment.
constraints:
	$(REQUIRE_PYTHON)
	$(PYTHON) -m venv --clear --upgrade-deps build/constraints
	build/constraints/bin/pip install --quiet '.[dev,bench]' wheel
	build/constraints/bin/pip list --format=freeze --exclude cm2ray > constraints.txt

demo: install
	$(BIN)/cm2ray continual demo

test: install
	$(BIN)/pytest

test-fast: install
	$(BIN)/pytest -m 'not cluster'

test-slow: install
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install
	$(BIN)/mkdocs build --strict

reference: install
	$(BIN)/python scripts/generate_reference.py

bench: install
	$(PIP_INSTALL) --editable '.[bench]'
	$(BIN)/python benchmarks/run.py $(ONLY)

# aeon needs older libraries than cm2ray does. Its Hydra needs torch.
.tools/aeon/bin/python:
	$(REQUIRE_PYTHON)
	$(PYTHON) -m venv .tools/aeon
	.tools/aeon/bin/pip install --quiet 'aeon>=1.7' torch

bench-sensors: install .tools/aeon/bin/python
	$(BIN)/python benchmarks/sensors.py .tools/aeon/bin/python $(MANIFEST) $(SENSORS)
