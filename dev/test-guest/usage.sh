# shellcheck shell=bash
# What sortie measures of known loads on two nodes. Each has two cores of two threads, and two GPUs.

# start_nodes v1|v2 [LINE...]
start_nodes() {
    make_node nid2
    # PMIx fails across nodes that share these.
    for folder in /tmp /dev/shm; do on_node mount -t tmpfs tmpfs "$folder"; done
    add_gpu c1 0 0
    add_gpu d1 1 1
    start_slurm "$1" "Sockets=2 CoresPerSocket=1 ThreadsPerCore=2 RealMemory=900 Gres=gpu:mi250:2" "${@:2}"
    enter_project
    gcc -O /mnt/load.c -o load
    write report </mnt/report
}

# near WHAT TRUTH GOT
near() {
    expect "$1 is within 5% of $2" "yes: *" "$(awk -v truth="$2" -v got="$3" \
        'BEGIN { print (got > 0.95 * truth && got < 1.05 * truth ? "yes: " : "no: ") got }')"
}

# measured WHAT CPU_SECONDS CORES MEBIBYTES LIMIT: compares the last run's figures with these. The job has left
# the times of its start and its end in $HOME/began and $HOME/ended. A core counts once, with one busy thread or two.
measured() {
    expect "$1 passes" passed "$(verdict status "$(last .id)")"
    near "its CPU time" "$2" "$(last .usage.cpu_seconds)"
    near "its share of the cores" "$(jq -n "100 * ([$2 / $3 / ($(<~/ended) - $(<~/began)), 1] | min)")" "$(last .usage.cpu_percent)"
    near "its peak memory" "$4" "$(last '.usage.peak_memory / 1048576')"
    expect "its cores, memory limit and sampled nodes" "$3 $(($5 << 20)) $(last .usage.nodes)" \
        "$(last '.usage | "\(.cores) \(.memory_limit) \(.sampled_nodes)"')"
    if [[ -e /run/etc/slurmdbd.conf ]]; then
        near "its CPU time, against that of sacct," "$(sacct --noheader --jobs="$(last .scheduler_id)" --format=TotalCPU |
            awk -F: 'NR == 1 { print 60 * $1 + $2 }')" "$(last .usage.cpu_seconds)"
    fi
}

# The loads are long, since the launches take about 8 s of CPU time here that belong to the job too.
known_loads() {
    write ranks <<'RANKS'
#!/bin/bash
# The second node's rank forks, and the first node's ends early.
if ((SLURM_PROCID == 1)); then exec "${0%/*}/load" 80 300 2 50; fi
exec "${0%/*}/load" 60 100
RANKS
    write sortie.toml <<'RECIPE'
[job.ranks]
before = "echo $EPOCHREALTIME >~/began"
command = "{source}/ranks"
after = "echo $EPOCHREALTIME >~/ended"
nodes = 2
ranks = 2
gpus_per_rank = 0
cores_per_rank = 1
memory = "600M"
RECIPE
    sbatch --quiet --nodelist=nid2 --mem=250M --output=neighbour --wrap 'echo started; ./load 40 200; sleep 900'
    await grep -q started neighbour
    verdict run ranks >/dev/null
    measured "a recipe's job beside another" 300 2 400 600
    scancel --user=user
    await queue_is_empty
}

# The steps come first. Without a cgroup for CPU time, one that fits between two later samples is missed.
short_steps() {
    write steps.sh <<'SCRIPT'
#!/bin/bash
#SBATCH --nodes=2 --ntasks=2 --mem=500M --time=20
echo $EPOCHREALTIME >~/began
for _ in {1..10}; do srun ./load 4 20; done
./load 80 300
echo $EPOCHREALTIME >~/ended
SCRIPT
    verdict run steps.sh >/dev/null
    measured "a script with short steps" 160 2 300 500
}

two_threads() {
    write threads.sh <<'SCRIPT'
#!/bin/bash
#SBATCH --cpus-per-task=2 --mem=400M --time=20
echo $EPOCHREALTIME >~/began
./load 30 200 1 0
echo $EPOCHREALTIME >~/ended
SCRIPT
    verdict run threads.sh >/dev/null
    measured "a script on both threads of a core" 60 1 200 400
}

# Each of the job's steps takes all its cores, GPUs and memory.
steps_beside_the_samplers() {
    write whole <<'WHOLE'
#!/bin/bash
./load 0 700 && ./report
WHOLE
    write whole.sh <<'SCRIPT'
#!/bin/bash
#SBATCH --nodes=2 --ntasks=2 --cpus-per-task=4 --gpus-per-node=2 --mem=800M --time=20
set -e
srun --exact --cpus-per-task=4 ./report >first
until squeue --noheader --steps --format=%j | grep -q sortie-sampler; do sleep 2; done
srun --immediate=60 --exact --cpus-per-task=4 ./whole >second
squeue --noheader --steps --format='%j %N' >steps
SCRIPT
    expect "a script that needs all that it holds passes" passed "$(verdict run whole.sh)"
    expect "the samplers' step ran beside its second step" "sortie-sampler nid2" "$(grep sampler steps)"
    for step in first second; do
        expect "its $step step has every CPU and GPU" "0 0-3:0,1 0-3 01 1 0-3:0,1 0-3 01" "$(sort "$step" | xargs)"
    done
}

idle_jobs() {
    write waiting <<'WAITING'
#!/bin/bash
# waiting LINES: the second node's rank writes that many lines, and computes nothing.
mkfifo "/tmp/never.$$"
exec <>"/tmp/never.$$"
if (($1 == 0)); then read -r; fi
for ((line = 0; line < $1; line++)); do
    read -r -t 20
    if ((SLURM_PROCID == 1)); then echo "$line" >>progress; fi
done
WAITING
    local job
    for job in hung:0 slow:10; do
        printf '%s\n' "[job.${job%:*}]" "command = '{source}/waiting ${job#*:}'" "stop_if_idle = '1m'" "time = '8m'" \
            "nodes = 2" "ranks = 2" "gpus_per_rank = 0" "cores_per_rank = 1" "memory = '300M'"
    done | write sortie.toml
    verdict run hung slow >/dev/null
    expect "a job that writes slowly is left alone" passed "$(verdict status slow)"
    expect "a hung job is stopped" "failed: it was idle*" "$(verdict status hung)"
    expect "with the state of each node's rank" "*nid1*waiting*nid2*waiting*" "$(cat "$(last .dir)/job.stacks")"
}

check_usage() {
    known_loads
    short_steps
    two_threads
    steps_beside_the_samplers
    idle_jobs
}
