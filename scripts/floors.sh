#!/usr/bin/env bash
# Tests the oldest versions that setup.cfg allows, of Python and of every package. micromamba installs Python and torch
# from conda-forge. Arguments go to pytest, in place of the usual files.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"
floor() { sed -nE "s/^ *$1[ =]*>=([0-9.]+).*/\1/p" setup.cfg; }
venv=$venv/floors
[[ -x $venv/bin/python ]] || micromamba create --quiet --yes --prefix "$venv" --channel conda-forge \
    "python=$(floor python_requires)" "pytorch-cpu=$(floor torch)" torchvision pip
export PATH="$venv/bin:$PATH" PYTHONPATH=$root:$root/integrations:$root/plugins
unset PYTHONDONTWRITEBYTECODE

# Each floor as an exact pin. The oldest Triton needs a newer torch, so `scripts/test.sh exhaustive` tests that.
sed -nE 's/^ +([a-z-]+)>=([0-9.]+).*/\1==\2.*/p' setup.cfg | grep -vE '^(torch|triton)=' >"$venv/floors.txt"
once floors python -m pip install --quiet --requirement "$venv/floors.txt" \
    hypothesis pytest pytest-xdist scipy peft bitsandbytes "datasets>=3"
python -m pip list --format freeze | grep -iE "^(torch|$(cut -d= -f1 "$venv/floors.txt" | paste -sd'|'))=="

[[ $# -gt 0 ]] || set -- tests/{compact,core,deltas/test_stored.py,contract/test_torch_optimizer.py} \
    tests/optimizers/test_{stream_adafactor,quantised_base}.py tests/hf/test_{trainer,streamed_passes}.py \
    tests/test_{lightning,timm,wandb}.py
# The SFT tests need a TRL that does not allow the oldest Accelerate.
python -m pytest --numprocesses 2 --dist worksteal -q -k "not triton and not sft" "$@"
