PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
READY := .venv/ready
FLOOR := .venv/triton-floor
FLOORS := .venv/floors
FLOOR_TESTS := tests/base tests/data tests/cli tests/lab tests/release tests/training \
	tests/checkpoint/test_checkpoint.py tests/frozen tests/nn/test_bag.py tests/optim/test_fused.py
# An old Arrow cannot build these two cases.
OLD_ARROW_CAN := not uuids-None and not periods-category

# Python compiles the few installed modules that are used, as it meets them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: lab demo quick test test-browser test-floors test-peers lint bench peers notebooks

lab: $(READY)
	$(BIN)/jupyter lab --ip=127.0.0.1 --LabApp.default_url=/lab/tree/00_start.ipynb $(LAB_FLAGS) notebooks

demo: $(READY)
	$(BIN)/embkit demo

# Two workers share the cores, so idle threads must sleep rather than spin.
quick test: export OMP_WAIT_POLICY := passive

# About two minutes on two cores, once Numba has cached its kernels. Runs no Triton kernel.
quick: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "not interpreter and not slow"

test: lint
	$(BIN)/pytest -q -n 2 --dist loadgroup --no-loadscope-reorder
	PYTHONSTARTUP=$(abspath tests/rehearsal.py) $(BIN)/pytest -q -n 2 --nbmake --nbmake-timeout=600 notebooks

# Needs Chromium, from the system's packages.
test-browser: $(READY)
	$(BIN)/pytest -q tests/browser.py

# embkit inside TorchRec's models, Lightning and Accelerate.
test-peers: peers
	$(PIP) -c constraints.txt --no-warn-conflicts lightning accelerate
	$(BIN)/pytest -q tests/peers.py

# The oldest versions that pyproject.toml allows, in front of the environment's own.
test-floors: $(FLOORS)/ready $(FLOOR)/ready
	EMBKIT_TRITON_FLOOR=$(abspath $(FLOOR)) $(BIN)/pytest -q tests/kernels/test_compile.py -k floor
	PYTHONPATH=$(abspath $(FLOORS)) NUMBA_CACHE_DIR=$(abspath $(FLOORS))/kernel-cache \
		$(BIN)/python -m pytest -q -m "not interpreter" -k "$(OLD_ARROW_CAN)" \
		tests/floors.py $(FLOOR_TESTS)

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
	$(BIN)/python docs/refresh.py notebooks/*.ipynb

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) -c constraints.txt -e ".[lab,dev]"
	touch $@

# The oldest supported Triton, which `test-floors` compiles every kernel with.
$(FLOOR)/ready: | $(READY)
	$(PIP) --no-deps --upgrade --target $(FLOOR) triton==3.6.0
	touch $@

$(FLOORS)/ready: pyproject.toml | $(READY)
	rm -rf $(FLOORS)
	$(PIP) --no-warn-conflicts --only-binary :all: --target $(FLOORS) $$($(BIN)/python tests/oldest.py)
	touch $@
