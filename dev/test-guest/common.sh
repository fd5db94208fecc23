# shellcheck shell=bash
# Shared by the checks. They run as root, and start sortie and Slurm's commands as an ordinary user.
set -uo pipefail
# shellcheck source=dev/test-guest/node.sh
source /mnt/node.sh

status=0
finish() {
    if (($? != 0 || status != 0)); then
        grep error /run/slurmd.log | tail
        exit 1
    fi
}
trap finish EXIT

# expect WHAT PATTERN GOT: an empty GOT always fails, since both may come from a command that failed.
expect() {
    # shellcheck disable=SC2053 # it is a pattern
    if [[ -n $3 && $3 == $2 ]]; then
        echo "ok: $1 (${3:0:200})"
    else
        printf 'FAILED: %s\n  wanted: %s\n  got:    %s\n' "$@"
        if [[ -e /run/said ]]; then tail -n 15 /run/said | cut -c-400; fi
        status=1
    fi
}

# await COMMAND...: repeats it until it succeeds.
await() {
    local deadline=$((SECONDS + 400))
    until "$@" &>/dev/null; do
        if ((SECONDS > deadline)); then echo "FAILED: no success of $*" && exit 1; fi
        sleep 1
    done
}

readonly as_user=(setpriv --reuid=1000 --regid=1000 --clear-groups)
sortie() { "${as_user[@]}" sortie "$@"; }
sortie_on_node() { on_node "${as_user[@]}" sortie "$@"; }
srun() { "${as_user[@]}" srun "$@"; }
sbatch() { "${as_user[@]}" sbatch "$@"; }

# Makes the user's project, and enters it.
enter_project() {
    install --directory --owner=user --group=user "$HOME" "$HOME/project"
    cd "$HOME/project" || exit
}

# write FILE: makes an executable file of the user's from stdin.
write() { install --owner=user --group=user /dev/stdin "$1"; }

# verdict ARGUMENT...: calls sortie, and prints the state and the reason of its last run, or its error.
verdict() {
    sortie --json "$@" 2>/run/said >/run/answer
    jq -r 'if .runs[0] then .runs[-1] | "\(.state)\(if .reason then ": " + .reason else "" end)"
        else "error: \(.error | tostring)" end' /run/answer
}

# last FILTER: that part of the run whose verdict was printed last.
last() { jq -r ".runs[-1] | $1" /run/answer; }

queue_is_empty() { [[ -z $(squeue --noheader) ]]; }

# Joins the second fields of lines that start with a rank.
in_rank_order() { sort -n | cut -d' ' -f2 | paste -sd' '; }

# One CPU on each line.
spelt_out() { tr , '\n' | awk -F- '{ for (cpu = $1; cpu <= $NF; cpu++) print cpu }' | sort; }

# side_by_side OPTION...: two jobs of two ranks, each of which holds its cores until both have reported.
side_by_side() {
    for job in a b; do
        srun --partition=shared --ntasks=2 --gpus-per-node=2 "$@" sortie bind -- bash -c \
            "./report >$job.\$SLURM_PROCID; sortie where --raw >$job.raw.\$SLURM_PROCID; touch done.$job.\$SLURM_PROCID
            until [[ -e done.a.0 && -e done.a.1 && -e done.b.0 && -e done.b.1 ]] || ((SECONDS > 300)); do sleep 1; done" &
    done
    wait
    for job in a b; do
        expect "job $job divides its own cores between its ranks" \
            "$(cut -d' ' -f3 "$job.0" | spelt_out | xargs)" "$(cut -d' ' -f2 "$job".? | cut -d: -f1 | spelt_out | xargs)"
        expect "where names the GPUs that the kernel lets job $job open" \
            "$(cut -d' ' -f4 "$job.0")" "$(jq -j '.has.gpus[].index' "$job".raw.?)"
    done
    expect "the jobs have 4 different GPUs, though each calls its own 0 and 1" "4 0 1 0 1" \
        "$(jq -r '.has.gpus[].pci' [ab].raw.? | sort -u | wc -l) $(cut -d' ' -f2 [ab].? | cut -d: -f2 | xargs)"
}
