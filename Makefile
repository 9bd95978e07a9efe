PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --no-compile
# pip would byte-compile on one core; like pip, we pass over files that are written for another Python.
COMPILE := $(BIN)/python -m compileall -qq -j 0 .venv/lib || true

.PHONY: demo test lint gpu-check copies install

demo: install  ## the main job; add flags with ARGS="--preset smoke"
	$(BIN)/python eagle.py --env walker_walk --lam 0.001 $(ARGS)

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check: install  ## tries every script on this machine's GPU, and projects the hours of a full run
	$(BIN)/fovea check $(ARGS)

copies: install  ## carries an edit of a repeated definition to the other scripts: make copies FROM=eagle.py
	$(BIN)/python tests/copies.py $(FROM)

install: .venv/.installed

# After Python 3.12, labmaze would have to be built with Bazel. Only dm_control's locomotion tasks import it, so there
# dm_control is installed without its dependencies, and constraints.txt supplies the others.
# The apt line adds Mesa's software renderer, if nothing can render and we may install packages without asking.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@set -e; if $(BIN)/python -c "import sys; sys.exit(sys.version_info >= (3, 13))"; then \
		set -x; \
		$(PIP) -c constraints.txt -e ".[dev]"; \
	else \
		set -x; \
		grep -v "^dm_control" constraints.txt > .venv/requirements.txt; \
		$(PIP) --only-binary :all: -r .venv/requirements.txt; \
		$(PIP) -c constraints.txt --no-deps --ignore-requires-python dm_control -e .; \
	fi
	@$(COMPILE)
	@$(BIN)/python -c "import envs; envs.renderer()" 2>/dev/null || ! command -v apt-get >/dev/null || \
		[ "$$(id -u)" != 0 ] || { apt-get update && apt-get install -y libegl1 libgl1-mesa-dri; }
	@touch $@
