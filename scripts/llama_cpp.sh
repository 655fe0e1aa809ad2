#!/usr/bin/env bash
# Checks an exported adapter in the real llama.cpp, which micromamba installs from conda-forge unless it is on the PATH.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare hf
once gguf install --upgrade --no-deps --target "$venv/gguf" gguf
if ! command -v llama-perplexity >/dev/null; then
    once llama micromamba create --quiet --yes --prefix "$venv/llama.cpp" --channel conda-forge 'llama.cpp=*=cpu*'
    export PATH="$PATH:$venv/llama.cpp/bin"
fi
PYTHONPATH=$venv/gguf python "$root/tests/servers/llama_cpp.py" "$@"
