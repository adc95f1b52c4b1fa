PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: test lint demo bench

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -q

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/examples
	$(BIN)/python examples/private_unet.py

# `make bench ONLY=step` runs benchmarks/bench_step.py alone.
ONLY ?= *
bench: .venv/dev
	@set -e; for file in benchmarks/bench_$(ONLY).py; do \
		$(BIN)/python -m benchmarks.$$(basename $$file .py); \
	done

.venv/torch: constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --requirement constraints.txt
	touch $@

.venv/examples: .venv/torch pyproject.toml
	$(INSTALL) --editable ".[examples]"
	touch $@

.venv/dev: .venv/torch pyproject.toml
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps backpack-for-pytorch==1.7.1 tensorrt-stubs
	# Five of its signatures are not valid Python, which would stop mypy.
	sed -i.orig -e 's/, in: /, in_: /' -e 's/channel_axis: int) -> IScale/channel_axis: int = ...) -> IScale/' \
		.venv/lib/*/site-packages/tensorrt_bindings/tensorrt.pyi
	touch $@
