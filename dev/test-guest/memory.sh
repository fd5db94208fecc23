# shellcheck shell=bash
# Jobs that the kernel kills for their memory. The check has started Slurm.
enter_project
write use <<'USE'
#!/bin/bash
# use MEBIBYTES [RANK]: only that rank uses the memory, and the others wait for it.
[[ ${2:-${SLURM_PROCID:-}} == "${SLURM_PROCID:-}" ]] || exec sleep 600
exec dd if=/dev/zero of=/dev/null bs="$1M" count=1 status=none
USE
write sortie.toml <<'RECIPE'
[job.fits]
command = "{source}/use 20"
memory = "200M"

[job.rank]
command = "{source}/use 400 1"
ranks = 2
memory = "200M"

[job.step]
command = "{source}/use 400"
ranks = 2
memory = "200M"

[job.child]
command = "bash -c '{source}/use 400; echo done'"
memory = "200M"

[job.silent]
command = "bash -c '{launcher} {source}/use 400 2>/dev/null || :'"
launch = false
memory = "200M"

[job.before]
before = "{source}/use 400"
command = "true"
memory = "200M"

[job.overlooked]
before = "{source}/use 400 || true"
command = "true"
memory = "200M"
RECIPE

expect "a job within its limit passes" passed "$(verdict run fits --cores-per-rank 1)"
expect "and sortie's own memory is not given as the program's" null "$(last .peak_memory)"

# killed JOB WHAT REASON
killed() {
    expect "$2" "failed: $3 ran out of memory*" "$(verdict run "$1" --cores-per-rank 1)"
    expect "and explain puts that first" out-of-memory "$(sortie explain last --json | jq -r '.causes[0].name')"
}
killed rank "one rank of two is killed" "its step *.1"
killed step "all ranks are killed" "its step *.1"
killed child "a rank's child is killed, and the rank ends with 0" "its step *.1"
killed before "the recipe's before is killed" "?before?"
killed overlooked "that is so even if the script goes on" "its script"

mkdir package
write package/sortie.toml <<RECIPE
[build]
script = "$PWD/use 400"
request = { cores = 1, memory = "200M" }
RECIPE
expect "a build job is killed" "error: *ran out of memory*request.memory*" "$(verdict -C package build)"
