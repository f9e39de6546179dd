#!/usr/bin/env bash
# Tests and benchmarks on a GPU, from a bare checkout, within 8 minutes.
# Needs embkit's dependencies and pytest. Records go to $OUT or data/results.
# The sharding tests and the last benchmarks use NCCL, on as many GPUs as there are.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/kernels${PYTHONPATH:+:$PYTHONPATH}"
python=${PYTHON:-python3}
out=${OUT:-data/results}

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "no CUDA device")' || exit
mkdir -p "$out"
logs=$(mktemp -d)
status=0

# A process for each file, as most of the time goes to compiling kernels.
# The distributed tests share one process, so that their ranks start once.
files=(tests/distributed)
for file in tests/test_*.py tests/*/test_*.py; do
  [[ $file == tests/distributed/* ]] || files+=("$file")
done
running=()
for file in "${files[@]}"; do
  OMP_NUM_THREADS=2 timeout 250 "$python" -m pytest -q --tb=short -p no:cacheprovider \
    -k cuda "$file" >"$logs/$(basename "$file")" 2>&1 &
  running+=($!)
done
for i in "${!files[@]}"; do
  wait "${running[$i]}"
  code=$?
  log=$logs/$(basename "${files[$i]}")
  case $code in
    0) echo "${files[$i]}: $(tail -n 1 "$log")" ;;
    5) ;; # no GPU test in this file
    *) status=1; echo "${files[$i]}: FAILED with exit code $code"; tail -n 60 "$log" ;;
  esac
done >"$out/gpu-tests.txt"
cat "$out/gpu-tests.txt"

# Records are saved after each workload, so a timeout loses only those still to come.
bench() { timeout "$1" "$python" -m embkit bench "${@:2}" || status=1; }
gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())')
bench 145 --device cuda --out "$out" --rounds 3 -w small -w large -w ragged -w cvm -w sequence -w dcnv2 -w find
bench 50 scale --device cuda --out "$out" --rounds 2 --ranks "$gpus"
bench 20 serve --threads 0 --json >"$out/gpu-serve.json"
exit $status
