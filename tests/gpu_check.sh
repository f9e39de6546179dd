#!/usr/bin/env bash
# Tests and benchmarks on a GPU, from a bare checkout, in stages that each end within ten minutes.
# Needs embkit's dependencies and pytest. Results go to $OUT or data/results. See --help.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/kernels${PYTHONPATH:+:$PYTHONPATH}"
# A process that hangs is aborted, and must then leave a traceback but no dump of its memory.
export PYTHONFAULTHANDLER=1 PYTHONUNBUFFERED=1
ulimit -c 0
# The tests need no plugin, and whichever a machine has would load into every process.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
exec "${PYTHON:-python3}" -m tests.gpu_check "$@"
