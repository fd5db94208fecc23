# shellcheck shell=bash disable=SC2016
# Input past the limits of docs/limits.md, for the tests and for dev/benchmarks/limits. Both run this
# in an empty folder, and define `past WHAT STATUS WORDS ARGUMENTS...`, which runs sortie under a
# memory cap and expects that status and those words.

# repeat COUNT FORMAT: printf's format over and over, with %d counting from 1.
repeat() {
    awk -v count="$1" -v format="$2" 'BEGIN { for (i = 1; i <= count; i++) printf format, i, i + 1 }'
}

files() {
    truncate -s 2G huge
    mkdir folder && mkfifo pipe && ln -s loop loop
    past "a script's size" 2 "limit of 4 MiB" check ./huge
    past "a script on a pipe" 2 "limit of 4 MiB" check <(yes)
    past "a topology's size" 2 "limit of 16 MiB" place --topology huge
    past "a profile's size" 2 "limit of 4 MiB" site show --site ./huge
    local command
    for command in check explain where "place --topology"; do
        # shellcheck disable=SC2086
        {
            past "$command of a device" 2 "is a device" $command /dev/zero
            past "$command of an idle pipe" 2 "nothing writes to" $command ./pipe
            past "$command of a folder" 2 "is a folder" $command ./folder
            past "$command of a loop of links" 2 "symbolic links" $command ./loop
        }
    done
    past "inspect of a device" 2 "not a regular file" inspect /dev/zero
    ln huge folder/run.json
    past "a run's record" 2 "limit of 256 MiB" explain ./folder
    ln huge folder/config.toml
    SORTIE_HOME=$PWD/folder past "the configuration's size" 2 "limit of 4 MiB" config
    ln huge folder/sortie.toml
    past "a recipe's size" 2 "limit of 4 MiB" -C folder run
}

# script WHAT: reading the script on stdin stops with a note.
script() {
    cat <(echo '#!/bin/bash') - >job.sh
    past "$1" 0 "only its start was checked" check job.sh --site lumi
}

scripts() {
    script "a script's commands" < <(repeat 2000000 ':;')
    script "a script's steps" <<<'for a in {1..300}; do for b in {1..300}; do echo a b c; done; done'
    script "a script's depth" <<<'f() { f; }; f'
    script "a script's directives" < <(repeat 200000 '#SBATCH -J a\n')
    script "one long directive" < <(printf '#SBATCH -' && repeat 3000000 v)
    script "arguments that double" <<<'set -- a; for a in {1..64}; do set -- "$@" "$@"; done'
    script "a value of many values" < <(printf 'a=' && repeat 200000 x && printf '\nb=' && repeat 20000 '$a')
    script "a long word in a loop" < <(printf 'for a in {1..300}; do ./app ' && repeat 3000000 x && echo '; done')
    script "an array that each command keeps" <<<'for a in {1..300}; do for b in {1..300}; do c+=(x); ./app; done; done'
    script "variables that each command keeps" < <(repeat 20000 'a%d=1; ./app\n')
}

# recipe WHAT WORDS: a job with the keys on stdin is refused.
recipe() {
    cat <(echo 'job.a.command = "true"') - >sortie.toml
    past "$1" 2 "$2" run a --dry-run --site local
}

recipes() {
    recipe "a recipe's values" "250000 keys and values" < <(printf 'job.a.inputs = [' && repeat 2000000 1,)
    recipe "a recipe's depth" "recursion depth" < <(printf 'job.a.vars.b = ' && repeat 100000 '[')
    recipe "a recipe's sites" "limit of 100 sites" < <(repeat 20000 '[on.s%d.job.a]\n')
    recipe "one list of a sweep" "limit of 10000 runs" < <(printf 'job.a.vary.vars.b = [' && repeat 10001 %d, && echo ']')
    recipe "a sweep's cases" "limit of 10000 runs" < <(printf 'job.a.cases = [' && repeat 10001 '{},' && echo ']')
    recipe "a sweep's points" "limit of 10000 runs" < <(repeat 70 'job.a.vary.vars.b%d = [1, 2]\n')
    recipe "a chain of jobs" "limit of 200 jobs" < <(echo 'job.a.depends_on = "b1"' && repeat 201 'job.b%d = { command = "true", depends_on = "b%d" }\n')
    recipe "a chain of toolchains" "more than 32" < <(echo 'job.a.toolchain = "t1"' && repeat 40 'toolchain.t%d.extends = "t%d"\n')
    recipe "a chain of packages" "limit of 200 packages" < <(echo 'job.a.needs = "p1"' && repeat 202 'package.p%d = { path = ".", system = "none", needs = "p%d" }\n')
    recipe "a metric's pattern" "exceeds size limit" <<<"job.a.metric.b.pattern = '(\w{1000}){1000}'"
    recipe "a time limit" "not a time limit" <<<'job.a.time = "3651d"'
    recipe "an amount of memory" "not an amount of memory" <<<'job.a.memory = "9999999T"'
    truncate -s 17M template
    recipe "a template's size" "limit of 16 MiB" <<<'job.a.templates = "template"'

    # These are cut down, and the job goes on to miss its input.
    local last='job.a.inputs = "absent"'
    recipe "doubtful placeholders" absent < <(printf '%s\njob.a.before = "' "$last" && repeat 15000 '{rank} ' && echo '"')
    recipe "open braces" absent < <(printf '%s\njob.a.env.B = "' "$last" && repeat 20000 '${' && echo '"')
    recipe "a list of splices" absent < <(printf '%s\njob.a.vars.b = [' "$last" && repeat 5000 1, &&
        printf ']\non.local.job.a.vars.b = [' && repeat 5000 '"...",' && echo ']')

    local flag
    for flag in ranks nodes ranks-per-node gpus-per-node; do
        past "--$flag" 2 "at most 67108864" run --dry-run --site local "--$flag" 4000000000
    done
    past --repeat 2 "limit of 10000 runs" run --dry-run --site local --repeat 4000000000

    truncate -s 2G zeros && tar --sparse -czf bomb.tar.gz zeros && rm zeros
    printf 'build.needs = "a"\nbuild.system = "none"\npackage.a.url = "file://%s"\n' "$PWD/bomb.tar.gz" >sortie.toml
    past "an archive's contents" 2 "unpacks to more than" fetch
    truncate -s 5M sortie.lock
    past "a lock's size" 2 "limit of 4 MiB" fetch
}

# topology WHAT WORDS: a machine with the elements on stdin is refused.
topology() {
    cat <(echo '<topology><object type="Machine" cpuset="0xff">') - <(echo '</object></topology>') >node.xml
    past "$1" 2 "$2" place --topology node.xml
}

nodes() {
    topology "a topology's elements" "more than 100000 elements" < <(repeat 400000 '<a/>')
    topology "a topology's depth" "more than 64 deep" < <(repeat 400000 '<a>')
    topology "a topology's GPUs" "more than 1024 GPUs" < <(repeat 5000 '<object type="PCIDev" pci_busid="%d" pci_type="0302 [10de:1]"/>')
    past "a list of CPUs" 2 "at most 8191" place --granted-cpus 0-4000000000
    echo 'node.a.cores = 4000000000' >site.toml
    past "a profile's cores" 2 "1 to 8192 CPUs" site show --site ./site.toml
    echo 'node.a.gpus = 4000000000' >site.toml
    past "a profile's GPUs" 2 "limit of 1024" site show --site ./site.toml
    past "the ranks of a node" 2 "8192 on one node" where <(yes '{"format":1,"host":"a","rank":0,"ranks":1,"has":{},"node":{}}')

    mkdir bin && touch slurm.conf
    local command
    for command in sinfo scontrol sbatch; do
        printf '#!/bin/sh\nexec yes %s\n' "$(repeat 1000 x)" >"bin/$command" && chmod +x "bin/$command"
    done
    PATH=$PWD/bin:$PATH SLURM_CONF=$PWD/slurm.conf past "a listing of GPUs" 2 "limit of 128 MiB" gpus --site slurm
    PATH=$PWD/bin:$PATH SLURM_CONF=$PWD/slurm.conf past "a reply of Slurm" 2 "limit of 128 MiB" site learn --no-job
}
