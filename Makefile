PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: help run test lint format benchmark train lock

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "  make %-10s %s\n", $$1, $$2}' Makefile

run: $(INSTALLED) ## Start the service and analyse a synthetic study
	$(BIN)/prostate-cad serve --demo

test: $(INSTALLED)-dev ## Run the tests
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)-dev $(INSTALLED)-train ## Check style, types and imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)-dev ## Format the code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

benchmark: $(INSTALLED)-dev .peers/installed ## Benchmark the service and the baseline tools on PROSTATE_CAD_TEST_DATA
	$(BIN)/python -m benchmarks

train: $(INSTALLED) ## Retrain the shipped detectors on PROSTATE_CAD_TEST_DATA
	$(BIN)/prostate-cad train "$(PROSTATE_CAD_TEST_DATA)" --out models --name default --no-report

lock: ## Regenerate requirements.lock (requires uv)
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements.lock

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml requirements.lock | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint requirements.lock --editable .
	@touch $@

$(INSTALLED)-%: pyproject.toml requirements.lock | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[$*]'
	@touch $@

# The baseline tools require a different ONNX Runtime build, so they use a separate environment.
.peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --quiet --requirement $<
	@touch $@
