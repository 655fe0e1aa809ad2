# Sourced by the other scripts. `prepare [EXTRAS]` makes and activates the virtual environment.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${MEMOPT_VENV:-$root/.venv}

# Runs a command unless it has already succeeded with the present requirements.
once() {
    local stamp="$venv/.done-$1" wanted
    wanted=$(cat "$root/setup.cfg" "$root/constraints.txt" "$root"/scripts/*.sh | cksum)$root
    shift
    if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
        "$@"
        echo "$wanted" >"$stamp"
    fi
}

install() {
    python -m pip install --quiet --constraint "$root/constraints.txt" "$@"
}

prepare() {
    [[ -x $venv/bin/python ]] || "${PYTHON:-python3}" -m venv "$venv"
    export PATH="$venv/bin:$PATH"
    echo "Checking the packages in $venv; the first time takes a few minutes."
    once torch install torch
    once "${1-core}" install --editable "$root${1:+[$1]}"
}
