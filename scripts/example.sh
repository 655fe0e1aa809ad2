#!/usr/bin/env bash
# Fine-tunes distilgpt2 with StreamAdafactor. Arguments go to examples/finetune_lm.py.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare hf
python "$root/examples/finetune_lm.py" "$@"
