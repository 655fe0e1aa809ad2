#!/usr/bin/env bash
# Measures or tests memopt on this machine's GPU, in under ten minutes each, and writes the results into FOLDER.
#
#   scripts/gpu.sh headline FOLDER [--dry-run]    trains a Llama of 8B's shape beside LoRA and the frozen model
#   scripts/gpu.sh tests FOLDER [--dry-run]       runs the kernels' and the contract's tests
#
# It needs no network. It needs torch, Triton, Transformers and Accelerate, and skips what needs a missing peft or
# bitsandbytes. The tests need pytest and SciPy. WHEELS may name a folder of wheels, which are unpacked for this run
# alone. `--dry-run` tries the same steps on the CPU.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
if [[ $# -lt 2 || $2 == -* || ($1 != headline && $1 != tests) ]]; then
    sed -n '2,/^set /s/^# \?//p' "$0" >&2
    exit 2
fi

unpacked=$(mktemp -d)
trap 'rm -r "$unpacked"' EXIT
if [[ -n ${WHEELS-} ]]; then
    "$python" -m pip install --quiet --no-index --no-deps --target "$unpacked" "$WHEELS"/*.whl
fi
export PYTHONPATH="$root:$root/integrations:$root/benchmarks:$unpacked${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1

if [[ " $* " != *" --dry-run "* ]] && ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "torch finds no GPU here. Add --dry-run to try the script on the CPU." >&2
    exit 1
fi
mkdir -p "$2"
if [[ $1 == headline ]]; then
    card=${CUDA_VISIBLE_DEVICES:-0}
    export CUDA_VISIBLE_DEVICES=${card%%,*}  # one card, or Trainer would spread the batch
fi
"$python" -m "gpu.$1" "${@:2}"
