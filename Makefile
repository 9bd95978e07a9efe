PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install

demo: install  ## the main job; add flags with ARGS="--preset smoke"
	$(BIN)/python eagle.py --env walker_walk --lam 0.001 $(ARGS)

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.installed

# pip would byte-compile on one core; like pip, we pass over files that are written for another Python.
# The last line adds Mesa's software renderer, if nothing can render and we may install packages without asking.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile -c constraints.txt -e ".[dev]"
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	@$(BIN)/python -c "import envs; envs.renderer()" 2>/dev/null || ! command -v apt-get >/dev/null || \
		[ "$$(id -u)" != 0 ] || { apt-get update && apt-get install -y libegl1 libgl1-mesa-dri; }
	@touch $@
