#!/usr/bin/env bash
# Tests and measures memopt on this machine's GPU, in under ten minutes, and writes memopt-gpu.json.
# It installs nothing, and needs torch, Triton and Transformers, and pytest for the tests.
# `--dry-run` tries the same steps on the CPU; `--output FILE` moves the report.
# `--load-in-4bit` measures training over NF4 weights, beside QLoRA. It needs bitsandbytes and peft.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
export PYTHONPATH="$root:$root/integrations${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1
results=$(mktemp -d)
trap 'rm -r "$results"' EXIT

chosen="cuda or gpu or several_devices"
if [[ " $* " == *" --dry-run "* ]]; then
    chosen="test_it_descends and torch-cpu"
elif ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "torch finds no GPU here. Add --dry-run to try the script on the CPU." >&2
    exit 1
fi

# pytest stops cleanly on an interrupt, and so still reports the tests that it has run.
status=0
timeout --signal=INT --kill-after=10 300 "$python" -m pytest -q -k "$chosen" --junitxml "$results/tests.xml" \
    "$root"/tests/kernels/test_{adam,selection,products,thin_products}.py "$root/tests/contract" \
    "$root"/tests/optimizers/test_{apollo,column_adafactor,grad_storage}.py \
    --ignore "$root/tests/contract/test_properties.py" || status=$?
timeout 280 "$python" "$root/benchmarks/gpu_report.py" --tests "$results/tests.xml" "$@"
exit $status
