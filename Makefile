# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
SIDE_BY_SIDE := -n auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder
PYTEST := $(BIN)/pytest $(SIDE_BY_SIDE)
# `make test-oldest` has an environment of its own, and runs what leans hardest on the libraries.
OLDEST_PYTHON ?= python3.10
OLDEST_BIN := .venv/oldest/$(notdir $(BIN))
OLDEST_TESTS := tests/base tests/cli tests/media tests/request tests/project/test_compatibility.py \
	tests/project/test_doc_examples.py tests/project/test_phone_files.py tests/pipeline/test_delivery.py \
	tests/pipeline/test_delivery_of_footage.py tests/pipeline/test_editing.py \
	tests/training/test_finetune_command.py tests/weights/test_layouts.py
# The tests use the comfy-kitchen that a current ComfyUI has. KITCHEN=installed or none picks another.
KITCHEN ?= 0.2.44
KITCHEN_PATH_none := $(CURDIR)/tests/support/without_kitchen
WITH_KITCHEN = PYTHONPATH="$(or $(KITCHEN_PATH_$(KITCHEN)),$(CURDIR)/.venv/kitchen/$(KITCHEN))"
# They also use its frontend and its templates. tests/support/current.py finds both here.
CURRENT := .venv/frontend/1.62.3 .venv/templates/0.1.123
# The tests start dozens of processes, each of which would compile the pack and ComfyUI again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-model examples messages test test-slow test-kitchens test-oldest host-requirements lint bench gpu-pack

demo: .venv/.installed
	$(BIN)/h3 demo

# Trains the demo model again, in about 140 minutes on one core. Run it again to go on after a stop.
demo-model: .venv/.installed
	$(BIN)/python -m tools.demo_model

test: lint host-requirements .venv/kitchen/$(KITCHEN) $(CURRENT)
	$(WITH_KITCHEN) $(PYTEST) -m "not slow"

test-slow: host-requirements .venv/kitchen/$(KITCHEN) $(CURRENT)
	$(WITH_KITCHEN) $(PYTEST) -m slow

# What depends on comfy-kitchen, again with the oldest ComfyUI's and with none.
test-kitchens: host-requirements
	$(PYTEST) -m kitchen
	PYTHONPATH="$(KITCHEN_PATH_none)" $(PYTEST) -m kitchen

test-oldest: .venv/oldest/.installed
	$(OLDEST_BIN)/pytest $(SIDE_BY_SIDE) -m "not slow" $(OLDEST_TESTS)

# The canvas examples, their thumbnails and the README's picture. NAMES="tiny still" makes only those.
examples: host-requirements $(CURRENT)
	$(BIN)/python tests/make_canvas_examples.py $(NAMES)

# Brings the catalogues in locales/ up to date with the source, and lists what is left to translate.
messages: .venv/.installed
	$(BIN)/python -m tools.messages

host-requirements: .venv/.installed-dev
	$(BIN)/python tests/install_host_requirements.py

bench: .venv/.installed-dev .venv/kitchen/$(KITCHEN)
	$(WITH_KITCHEN) $(BIN)/python -m benchmarks

gpu-pack:
	$(PYTHON) harness/gpu_pack.py

# mypy needs the package's folder to carry its name.
lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	links=$$(mktemp -d) && ln -s "$(CURDIR)" "$$links/comfyui_h3" && \
	(cd "$$links" && "$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" \
		--cache-dir "$(CURDIR)/.mypy_cache" -p comfyui_h3); \
	status=$$?; rm -r "$$links"; exit $$status

.venv/kitchen/installed .venv/kitchen/none: | .venv/.installed
	mkdir -p $@

# Installs one version of a package beside the environment, which keeps the version that ComfyUI asks for.
beside = $(BIN)/pip install --quiet --upgrade --no-deps --target $@.part $(1)==$* && mv $@.part $@

.venv/kitchen/%: | .venv/.installed
	$(call beside,comfy-kitchen)

.venv/frontend/%: | .venv/.installed
	$(call beside,comfyui-frontend-package)

.venv/templates/%: | .venv/.installed
	$(call beside,comfyui-workflow-templates-json)

.venv/.installed: pyproject.toml requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/oldest/.installed: pyproject.toml tests/oldest.txt
	test -x $(OLDEST_BIN)/pip || $(OLDEST_PYTHON) -m venv .venv/oldest
	$(OLDEST_BIN)/pip install --quiet -e . -r tests/oldest.txt
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@
