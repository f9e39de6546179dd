PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
READY := .venv/ready
FLOOR := .venv/triton-floor

# Python compiles the few installed modules that are used, as it meets them.
unexport PYTHONDONTWRITEBYTECODE

# Triton exists for Linux only.
ifeq ($(shell uname),Linux)
TEST_NEEDS := $(FLOOR)/ready
export EMBKIT_TRITON_FLOOR := $(CURDIR)/$(FLOOR)
endif

.PHONY: lab demo quick test test-browser lint bench peers notebooks

lab: $(READY)
	$(BIN)/jupyter lab --ip=127.0.0.1 $(LAB_FLAGS) notebooks

demo: $(READY)
	$(BIN)/embkit demo

# Two workers share the cores, so idle threads must sleep rather than spin.
quick test: export OMP_WAIT_POLICY := passive

# About two minutes on two cores, once Numba has cached its kernels. Runs no Triton kernel.
quick: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "not interpreter and not slow"

test: lint $(TEST_NEEDS)
	$(BIN)/pytest -q -n 2 --dist loadgroup
	$(BIN)/pytest -q -n 2 --nbmake --nbmake-timeout=600 notebooks

# Needs Chromium, from the system's packages.
test-browser: $(READY)
	$(BIN)/pytest -q tests/browser.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/embkit bench $(BENCH_FLAGS)

# The peers' own requirements would replace torch.
peers: $(READY)
	$(PIP) -c constraints.txt --no-deps fbgemm-gpu-cpu torchrec
	$(PIP) -c constraints.txt --no-warn-conflicts torchmetrics tensordict iopath pyre-extensions

notebooks: $(READY)
	$(BIN)/python notebooks/refresh.py notebooks/*.ipynb

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) -c constraints.txt -e ".[lab,dev]"
	touch $@

# The oldest supported Triton, which the tests also compile every kernel with.
$(FLOOR)/ready: | $(READY)
	$(PIP) --no-deps --upgrade --target $(FLOOR) triton==3.6.0
	touch $@
