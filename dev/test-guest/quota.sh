# shellcheck shell=bash
# A quota that is reached at each stage of a run. The check has put the home on /run/disk.
start_slurm v2 "RealMemory=700"
enter_project

# room KIBIBYTES FILES: sets the user's hard limits that far above what is in use. `-` is no limit.
room() {
    local used files
    sync
    read -r _ _ used _ _ _ files _ < <(repquota --raw-grace /run/disk | grep '^user ')
    if [[ $1 == - ]]; then used=0; else ((used += $1)); fi
    if [[ $2 == - ]]; then files=0; else ((files += $2)); fi
    setquota user 0 "$used" 0 "$files" /run/disk
}

# The shell's `echo` overlooks an error that comes only as the file is closed, as many programs do.
write Makefile <<'MAKE'
solver: solver.sh table
	cp solver.sh $@
table: solver.sh
	printf '%2000000s\n' '' >$@
	for part in $$(seq 30); do echo $$part >part.$$part.$$$$ || exit; done
install: solver
	install -D -t $(PREFIX)/bin solver table
MAKE
write solver.sh <<'SOLVER'
#!/bin/bash
echo "bytes = $(cat "${0%/*}/table" mesh | wc -c)"
case ${1:-} in
print) printf '%3000000s\n' '' ;;
save) printf '%3000000s\n' '' >result ;;
split) for part in {1..40}; do echo "$part" >"result.$part"; done ;;
briefly) printf '%3000000s\n' '' >scratch; printf '%9000s\n' '' >result; sleep 10; rm scratch ;;
esac 2>/dev/null
exit 0
SOLVER
head -c 1000000 /dev/urandom | write mesh
write sortie.toml <<'RECIPE'
[build]
system = "make"

[job.solve]
command = "solver"
inputs = ["mesh"]
launch = false
metric.bytes = { pattern = 'bytes = (\d+)', expect = 3000001 }
RECIPE
edit() { echo "# $RANDOM" >>solver.sh; }
own_files() { cksum Makefile mesh sortie.toml; }
before=$(own_files)
readonly named='*[Qq]uota*'

expect "a first build with too little room fails" "error: $named" "$(room 4500 - && verdict run solve)"
room - -
expect "with room, the run passes" passed "$(verdict run solve)"
first=$(last .id)

for limits in "1000 -" "- 20"; do
    edit
    # shellcheck disable=SC2086 # these are two words
    room $limits
    expect "a build with room for $limits (KiB, files) fails" "error: $named*Building*" "$(verdict build) $(</run/said)"
    room - -
    expect "with room, it is whole" passed "$(verdict run solve)"
done

# With more and more room, each of the steps that make a run meets the quota in its turn.
for limits in "0 -" "600 -" "1020 -" "1040 -" "- "{0,7,11}; do
    # shellcheck disable=SC2086
    room $limits
    expect "a run with room for $limits is not made, or fails" "@(error|failed): $named" "$(verdict run solve)"
done
expect "each job has its run" "$(squeue --noheader --states=all --format=%k | grep -c sortie)" \
    "$(sortie status --json | jq '[.runs[].scheduler_id | values] | length')"
room - -

for mode in print save split briefly; do
    if [[ $mode == split ]]; then room - 30; else room 2500 -; fi
    expect "a job that fills the quota ($mode) and ends with 0 fails" "failed: $named" "$(verdict run solve -- "$mode")"
    expect "and explain names the quota" "$named" "$(sortie explain last --json | jq -r '.causes[0].cause')"
    room - -
done
expect "with room, resume passes" passed "$(verdict resume last)"

# The quota fills while the job waits.
scontrol update PartitionName=shared State=DOWN
sortie run solve --detach 2>/run/said
room 0 0
scontrol update PartitionName=shared State=UP
await queue_is_empty
expect "a job that can write nothing fails" "failed: $named" "$(verdict status last)"
expect "an earlier run keeps its record" passed "$(verdict status "$first")"
expect "clean works without any room" "Removed*" "$(sortie clean --runs 2>&1 >/dev/null | tee /run/said | xargs)"
expect "and makes enough for the next run" passed "$(verdict run solve)"
expect "the user's files are as they were" "$before" "$(own_files)"
