PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements/pins.txt
export PATH := $(BIN):$(PATH)
# Or each of the tests' many processes would compile hoststep and the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test gpu lint platforms dev

demo: $(VENV)/.runtime
	$(BIN)/hoststep demo

# Idle OpenMP threads must sleep, or they spin on the core that the other worker needs.
test: dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile --sample-grids $(ARGS)

# It installs nothing: PYTHON is taken from .venv if there is one, and its torch must have CUDA.
gpu:
	.ci/gpu $(PYTHON)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

platforms: $(VENV)/.runtime
	$(BIN)/python -m tests.platforms $(ARGS)

dev: $(VENV)/.dev

$(VENV)/.runtime: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime requirements/dev.txt
	$(INSTALL) --requirement requirements/dev.txt
	touch $@
