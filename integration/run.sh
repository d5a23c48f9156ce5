#!/usr/bin/env bash
# Runs the doctor and the integration suite on the GPUs that it finds, or on the CPU. It works in the container and outside.
#   integration/run.sh [PYTEST ARGUMENT ...]
# PYTHON names an interpreter that has `pip install -e '.[test]'`; by default that of .venv, or else python3.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

if ! gpus=$("$python" -c 'import moe_plugin, pytest, torch; print(torch.cuda.device_count())'); then
  echo "$python lacks the plugin or pytest; run: $python -m pip install -e '.[test]'" >&2
  exit 2
fi
echo "Found $gpus GPU(s)."
"$python" -m moe_plugin_recipes doctor
if [ "$gpus" -gt 1 ]; then
  "$python" -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node="$gpus" -m moe_plugin_recipes doctor
fi

suite() { "$python" -m pytest -ra --override-ini testpaths=integration "$@"; }
if [ "$gpus" -eq 0 ]; then
  suite "$@"
  exit
fi
# The gpu tests take a GPU for each rank, and share them where there are too few. The others need to see none.
# pytest exits with 5 if the arguments select nothing, which one of the two passes may.
on_gpus=0 on_cpu=0
suite -m gpu "$@" || on_gpus=$?
CUDA_VISIBLE_DEVICES= suite -m 'not gpu' "$@" || on_cpu=$?
case "$on_gpus $on_cpu" in "0 0" | "0 5" | "5 0") ;; *) exit 1 ;; esac
