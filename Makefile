# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder
# The tests start dozens of processes, each of which would compile the pack and ComfyUI again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow host-requirements lint bench

demo: .venv/.installed
	$(BIN)/h3 demo

test: lint host-requirements
	$(PYTEST) -m "not slow"

test-slow: host-requirements
	$(PYTEST) -m slow

host-requirements: .venv/.installed-dev
	$(BIN)/python tests/install_host_requirements.py

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks

# mypy needs the package's folder to carry its name.
lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	links=$$(mktemp -d) && ln -s "$(CURDIR)" "$$links/comfyui_h3" && \
	(cd "$$links" && "$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" \
		--cache-dir "$(CURDIR)/.mypy_cache" -p comfyui_h3); \
	status=$$?; rm -r "$$links"; exit $$status

.venv/.installed: pyproject.toml requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@
