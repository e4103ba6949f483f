PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-lowest lint

demo: .venv/installed
	$(BIN)/spotfuse demo

test: .venv/installed
	$(BIN)/pytest -n 2

test-slow: .venv/installed
	$(BIN)/pytest -n 2 -m slow

# The tests that lean hardest on the libraries, with each at its lower bound but for torch.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest tests/engine/files tests/engine/extraction tests/engine/cli \
		tests/engine/kinetics/test_command.py tests/kernels/test_disk_cache.py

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

.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	sed -n '/"torch/d; /^dependencies/,/^]/s/.*"\(.*\)>=\(.*\)".*/\1==\2/p' $< > $(@D)/pins.txt
	$(@D)/bin/pip install -c .ci/constraints.txt -r $(@D)/pins.txt --editable . pytest hypothesis
	touch $@
