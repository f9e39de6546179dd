#!/usr/bin/env bash
# Tests and benchmarks on a GPU, from a bare checkout, within 8 minutes.
# Needs torch, triton, numba, pyarrow, safetensors, xxhash, typer, tqdm and pytest. Records go to $OUT or data/results.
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
files=(tests/library/test_*.py tests/gpu_free/test_host.py)
running=()
for file in "${files[@]}"; do
  OMP_NUM_THREADS=2 timeout 280 "$python" -m pytest -q --tb=short -p no:cacheprovider \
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

timeout 170 "$python" -m embkit bench --device cuda --out "$out" \
  -w small -w large -w ragged -w cvm -w sequence || status=1
exit $status
