#!/usr/bin/env bash
# Runs all tests. `fast` runs the core's and the contract's, without Triton, and `families` shares a fine-tune of
# every model family. Any other arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare dev
once fairseq install --no-deps fairseq==0.12.2
cd "$root"
unset PYTHONDONTWRITEBYTECODE  # or each of the many processes that the tests start would compile memopt again
if [[ ${1-} == fast ]]; then
    exec python -m pytest --numprocesses 2 --dist worksteal -q -k "not triton" "${@:2}" \
        tests/{compact,contract,core,optimizers} tests/hf/test_trainer.py tests/test_old_checkpoints.py
elif [[ ${1-} == families ]]; then
    MEMOPT_EVERY_FAMILY=1 exec python -m pytest --numprocesses 2 --dist worksteal -q "${@:2}" tests/deltas/test_families.py
elif (($#)); then
    exec python -m pytest "$@"
fi

# The oldest supported Transformers goes in a folder of its own, and shadows the newest for one run.
oldest="$venv/oldest-transformers"
once oldest install --upgrade --no-deps --target "$oldest" \
    transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 trl==0.24.0 datasets==4.1.1

# So do torchao and timm, which Transformers would otherwise import in every process that the tests start.
once torchao install --upgrade --no-deps --target "$venv/torchao" torchao
once timm install --upgrade --no-deps --target "$venv/timm" timm torchvision

python -m pytest --numprocesses 2 --dist worksteal -q -k "not torchao"
(
    PYTHONPATH=$venv/torchao python -m pytest -q -k torchao tests/hf/test_quantised.py
    PYTHONPATH=$venv/timm python -m pytest -q tests/test_timm.py
) &
with_others=$!
PYTHONPATH=$oldest python -c 'import transformers; assert transformers.__version__ == "4.57.6"'
# The newest huggingface_hub registers a pytest plug-in that the shadowing one lacks.
PYTHONPATH=$oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -p xdist --numprocesses 2 --dist worksteal -q \
    -m "not one_transformers" -k "not torchao" tests/hf
wait $with_others
