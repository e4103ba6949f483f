PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/spotfuse demo

test: .venv/installed
	$(BIN)/pytest -n 2

# mypy and import-linter cannot follow the package-dir mapping, so they read a copy laid out as in
# the wheel.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	tree=$$(mktemp -d) && cp -r engine $$tree/spotfuse && cp -r kernels model $$tree/spotfuse \
		&& $(BIN)/mypy --cache-dir $$tree/cache $$tree/spotfuse \
		&& PYTHONPATH=$$tree $(BIN)/lint-imports --no-cache; status=$$?; rm -rf $$tree; exit $$status

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@
