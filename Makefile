PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint $(CONSTRAINTS)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -q
# Nothing is compiled on installing, so what is imported must keep its bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test quick pytest sweep lint docs demo bench gpu test-torch check-install

test: lint docs pytest

quick: lint
	$(PYTEST) --one-in 20

pytest: $(VENV)/dev
	$(PYTEST)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

SWEEPS ?= tests/*/sweep_*.py
sweep: $(VENV)/dev
	$(PYTEST) $(SWEEPS)

docs: $(VENV)/dev
	$(BIN)/mkdocs build --strict

demo: $(VENV)/examples
	$(BIN)/python examples/private_unet.py

# `make bench ONLY=step` runs benchmarks/bench_step.py alone.
ONLY ?= *
bench: $(VENV)/dev
	@set -e; for file in benchmarks/bench_$(ONLY).py; do \
		$(BIN)/python -m benchmarks.$$(basename $$file .py); \
	done

gpu: $(VENV)/dev
	PYTHON=$(BIN)/python .ci/gpu
	$(BIN)/python -m benchmarks.gpu --compiled --seconds 600

TORCH ?= 2.16.0
test-torch:
	mkdir -p .venv-$(TORCH)
	test -f .venv-$(TORCH)/torch.txt || echo torch==$(TORCH) > .venv-$(TORCH)/torch.txt
	$(MAKE) pytest sweep VENV=.venv-$(TORCH) CONSTRAINTS=.venv-$(TORCH)/torch.txt \
		SWEEPS="tests/graph/sweep_operators.py tests/privacy/sweep_marks.py"

check-install:
	PYTHON=$(PYTHON) .ci/check-install

$(VENV)/torch: $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	touch $@

$(VENV)/examples: $(VENV)/torch pyproject.toml
	$(INSTALL) --editable ".[examples]"
	touch $@

$(VENV)/dev: $(VENV)/torch pyproject.toml
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps backpack-for-pytorch==1.7.1 tensorrt-stubs
	# Five of its signatures are not valid Python, which would stop mypy.
	sed -i.orig -e 's/, in: /, in_: /' -e 's/channel_axis: int) -> IScale/channel_axis: int = ...) -> IScale/' \
		$(VENV)/lib/*/site-packages/tensorrt_bindings/tensorrt.pyi
	touch $@
