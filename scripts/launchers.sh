#!/usr/bin/env bash
# Runs the recipes of docs/launchers.md in the real launchers, or in those named. Each gets an environment of 2 to 4 GB.
set -euo pipefail
declare -A packages=([llamafactory]=llamafactory==0.9.5 [swift]=ms-swift==4.6.0 [axolotl]=axolotl==0.19.0)
for name in ${@:-llamafactory swift axolotl}; do
    (
        MEMOPT_VENV=$(cd "$(dirname "$0")/.." && pwd)/.venv-$name
        source "$(dirname "$0")/environment.sh"
        prepare  # the launcher brings its own Transformers, which a later one's dependencies would break
        once launcher install "${packages[$name]}"
        # LLaMA-Factory brings these, whose compiled parts need CUDA's torch. Training on text uses neither.
        if [[ $name == llamafactory ]] && ! python -c 'import torchaudio, torchvision' 2>/dev/null; then
            python -m pip uninstall --quiet --yes torchvision
            rm -f "$venv"/lib/*/site-packages/torchaudio/lib/*.so
        fi
        memopt enable
        python "$root/tests/launchers/run_recipe.py" "${name/llamafactory/llamafactory-cli}"
    )
done
