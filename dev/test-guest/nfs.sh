# shellcheck shell=bash
# sortie on one NFS client and its jobs on another, with the default caching. The check has mounted the home.
start_slurm v2 "RealMemory=700"
enter_project

mkdir "$HOME/trial" && [[ ! -e $HOME/trial/file ]] && on_node touch "$HOME/trial/file"
expect "the login node remembers that a file was absent" absent "$([[ -e $HOME/trial/file ]] || echo absent)"

write Makefile <<'MAKE'
solver: solver.sh
	hostname >>/tmp/builds
	sleep $$(cat /tmp/build-time)
	cp solver.sh $@
MAKE
write solver.sh <<'SOLVER'
#!/bin/bash
mkdir -p out && echo "version = 1" | tee out/log
SOLVER
write sortie.toml <<'RECIPE'
[build]
system = "make"

[job.good]
command = "solver"
metric.version = { pattern = 'version = (\d)', file = "out/log" }

[job.next]
depends_on = ["good"]
command = "echo after"
launch = false

[job.bad]
command = "bash -c '[ -e tried ] || { touch tried; exit 7; }; solver'"
metric.version = { pattern = 'version = (\d)', file = "out/log" }

[job.slow]
command = "bash -c 'echo first; until [ -e /tmp/go ]; do sleep 1; done; echo second'"
launch = false

[job.reader]
command = "true"
launch = false
data = ["../table"]
RECIPE
echo 1 | write ../table
echo 0 >/tmp/build-time
write /tmp/builds </dev/null

expect "a short good job passes, with its metric and placement" "passed 1 1" \
    "$(verdict run good) $(last '"\(.metrics.version) \(.placement.nodes | length)"')"
expect "a short failed job has its true reason" "failed: *exit status 7*" "$(verdict run bad)"
expect "resume passes, with a file that was absent before" passed "$(verdict resume bad)"
expect "the other client sees that at once" passed "$(sortie_on_node status --json last | jq -r '.runs[0].state')"
expect "a chain passes" passed "$(verdict run next)"

sortie run slow --detach 2>/run/said
sortie logs -f >/run/followed 2>/run/said &
await grep -q first /run/followed
expect "status shows a job that runs" running "$(verdict status last)"
touch /tmp/go
wait
expect "logs -f shows all of its output" "first second" "$(xargs </run/followed)"
expect "and status its end" passed "$(verdict status last)"

rm /tmp/go
verdict run slow --detach >/dev/null
await grep -q first "$(last .dir)/job.out"
sortie cancel last 2>/run/said
await queue_is_empty
expect "cancel stops a job" "cancelled*" "$(verdict status last)"
touch /tmp/go
sortie_on_node resume last --detach 2>/run/said
await queue_is_empty
expect "which the other client resumes" passed "$(verdict status last)"

# A client trusts the size and time of a file for longer the longer that file has stayed the same.
scontrol update PartitionName=shared State=DOWN
on_node stat ../table >/dev/null
sortie run reader --detach 2>/run/said
on_node stat ../table >/dev/null
echo 2 >../table
scontrol update PartitionName=shared State=UP
await queue_is_empty
expect "a job notices data that the other client has just changed" "failed: *table*" "$(verdict status last)"

# set_version NUMBER: edits the source in place from the node, just after the login node has looked at it.
set_version() {
    sed "s/version = ./version = $1/" solver.sh >/run/edited
    stat solver.sh >/dev/null
    on_node dd if=/run/edited of=solver.sh conv=notrunc status=none
}
set_version 2
sortie build &>/run/said
expect "an edit from the other client is built" "2" "$(wc -l </tmp/builds)"

set_version 3
: >/tmp/builds
sortie build --as-job &>/run/said
expect "a build job builds once, and its result is used" "0 passed 3 nid1" \
    "$? $(verdict run good) $(last .metrics.version) $(xargs </tmp/builds)"

set_version 4
: >/tmp/builds
echo 15 >/tmp/build-time
sortie run good --detach --json >/run/here 2>/run/said &
sortie_on_node run good --detach --json >/run/there 2>/run/said.there
wait
await queue_is_empty
verdict status >/dev/null
expect "two clients that start at once build once" 1 "$(wc -l </tmp/builds)"
expect "and each gets a run of its own" "2 passed 4 passed 4" \
    "$(jq '.runs[0].id' /run/{here,there} | uniq | wc -l) $(jq -r '.runs[-2:][] | .state, .metrics.version' /run/answer | xargs)"

# NFS renames a file that is removed while its own client has it open, so its folder is not empty.
verdict status last >/dev/null
folder=$(last .dir)
exec {output}<"$folder/job.out" {program}<"$(find "$HOME" -path '*/trees/*' -name build.log | head -n 1)"
sortie clean --all >/dev/null 2>/run/said
expect "clean removes runs and builds whose files are open" "0 0" "$? $(sortie status --json | jq '.runs | length')"
expect "and leaves only those files" ".nfs .nfs" "$(find "$HOME" -path '*/.partial-*' -type f -printf '%.4f\n' | xargs)"
echo 0 >/tmp/build-time
expect "a run passes under a name that the node knew before" "passed good-1" "$(verdict run good) $(last .id)"
exec {output}<&- {program}<&-
