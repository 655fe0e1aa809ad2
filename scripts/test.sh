#!/usr/bin/env bash
# Runs the tests. `fast` runs the core's and the contract's, without Triton. `exhaustive` adds the full matrices of
# dtypes, GPU targets and frameworks' modes. `families` shares a fine-tune of every model family.
# Any other arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare dev
once fairseq install --no-deps fairseq==0.12.2
cd "$root"
unset PYTHONDONTWRITEBYTECODE  # or each of the many processes that the tests start would compile memopt again
in_parallel=(--numprocesses 2 --dist worksteal -q)
tier="not exhaustive" on_oldest=(tests/hf/test_{trainer,every_optimizer}.py)
case ${1-} in
"") ;;
exhaustive) tier="exhaustive or not exhaustive" on_oldest=(tests/hf) tritons="3.4 3.6" ;;
fast) exec python -m pytest "${in_parallel[@]}" -k "not triton" "${@:2}" \
    tests/{compact,contract,core,optimizers} tests/hf/test_trainer.py ;;
families) MEMOPT_EVERY_FAMILY=1 exec python -m pytest "${in_parallel[@]}" -m "" "${@:2}" \
    tests/deltas/test_families.py tests/hf/test_base_record.py ;;
*) exec python -m pytest "$@" ;;
esac

# The oldest supported Transformers goes in a folder of its own, and shadows the newest for one run.
oldest="$venv/oldest-transformers"
once oldest install --upgrade --no-deps --target "$oldest" \
    transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 trl==0.24.0 datasets==4.1.1

# So do torchao and timm, which Transformers would otherwise import in every process that the tests start.
once torchao install --upgrade --no-deps --target "$venv/torchao" torchao
once timm install --upgrade --no-deps --target "$venv/timm" timm torchvision

# torch 2.8 and 2.11 bring these Tritons, which lay the kernels out in their own ways.
for triton in ${tritons-}; do
    once "triton-$triton" install --upgrade --no-deps --target "$venv/triton-$triton" "triton==$triton.*"
    PYTHONPATH=$venv/triton-$triton python -m pytest -q -m "" -k cuda tests/kernels/test_triton_builds.py
done

python -m pytest "${in_parallel[@]}" -m "$tier" -k "not torchao"
(
    PYTHONPATH=$venv/torchao python -m pytest -q -m "$tier" -k torchao tests/hf/test_{quantised,generation}.py
    PYTHONPATH=$venv/timm python -m pytest -q -m "$tier" tests/test_timm.py
) &
with_others=$!
PYTHONPATH=$oldest python -c 'import transformers; assert transformers.__version__ == "4.57.6"'
# The newest huggingface_hub registers a pytest plug-in that the shadowing one lacks.
PYTHONPATH=$oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q \
    -m "($tier) and not one_transformers" -k "not torchao" "${on_oldest[@]}"
wait $with_others
