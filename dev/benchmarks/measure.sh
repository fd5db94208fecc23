# shellcheck shell=bash disable=SC2034
# Shared by the benchmarks that are written in bash.

repository=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
# shellcheck source=dev/common.sh
source "$repository/dev/common.sh"

sortie=$(realpath "${SORTIE:-$repository/target/release/sortie}")
scratch=$(mktemp -d)
trap 'chmod -R u+w "$scratch"; rm -rf "$scratch"' EXIT
export SORTIE_HOME=$scratch/home LC_ALL=C
missed=0

# cpu_ms RUNS COMMAND...: the mean CPU time of a run. Its last output is left in $scratch/output.
cpu_ms() {
    local TIMEFORMAT='%3U %3S' run
    { time for ((run = 0; run < $1; run++)); do "${@:2}" &>"$scratch/output" || :; done; } 2>&1 |
        awk -v runs="$1" '/^[0-9.]+ [0-9.]+$/ { printf "%.1f", ($1 + $2) * 1000 / runs }'
}

# peak_mb COMMAND...
peak_mb() {
    /usr/bin/time -q -f %M -o "$scratch/peak" "$@" &>/dev/null || :
    awk '{ printf "%.1f", $1 * 1024 / 1e6 }' "$scratch/peak"
}

# target TEXT CONDITION: the condition is an expression of awk.
target() {
    if awk "BEGIN { exit !($2) }"; then
        echo "$1: met"
    else
        echo "$1: missed"
        missed=1
    fi
}
