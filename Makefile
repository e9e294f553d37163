# Each target first sets up what it needs in .venv/ and .tools/. Pass flags on with ARGS="...".
PYTHON ?= python3
WITH = $(PYTHON) scripts/with_tools.py
MODEL ?= -hf HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0

.PHONY: serve test lint shaders

serve:
	@$(WITH) serve pumice serve $(MODEL) $(ARGS)

test:
	@$(WITH) test pytest -n auto --maxprocesses 8 --dist loadfile $(ARGS)

lint:
	@$(WITH) lint ruff check
	@$(WITH) lint ruff format --check
	@$(WITH) lint mypy
	@$(WITH) lint lint-imports
	@$(WITH) lint python -m pumice.kernels.build --check

shaders:
	@$(WITH) shaders python -m pumice.kernels.build $(ARGS)
