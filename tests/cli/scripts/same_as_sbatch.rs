//! Each script is submitted by `sbatch` in one folder and by sortie in another, and must not notice.

use std::collections::BTreeMap;
use std::path::Path;

use regex::Regex;

use super::*;

/// `SORTIE_TEST_SCRIPTS` gives another number of generated scripts, as `dev/test-slurms` does.
const GENERATED: u64 = 20;
/// These tell when and where a job ran, or by which file. Slurm decides the rest from the request.
const OF_THE_MOMENT: &str = "SubmitTime EligibleTime AccrueTime StartTime EndTime RunTime LastSchedEval \
    PreemptEligibleTime Scheduler Priority AllocNode:Sid Command SubmitLine SLUID OriginalSLUID";
/// The values of these depend on the process, or on which of a node's GPUs were free.
const OF_THE_PROCESS: &str = "_ SLURM_TASK_PID SLURM_JOB_START_TIME SLURM_JOB_END_TIME SLURM_JOB_GPUS \
    CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK SLURM_JOB_SLUID";

#[derive(Debug, Default)]
struct Case {
    title: String,
    script: String,
    variables: Vec<String>,
    options: Vec<String>,
    arguments: Vec<String>,
}

fn forms() -> Vec<Case> {
    let form = |text: &str| {
        let (heading, script) = text.split_once('\n').unwrap();
        let mut parts =
            heading.split('|').map(|part| part.split_whitespace().map(String::from).collect());
        let mut next = || parts.next().unwrap_or_default();
        let (_, variables, options, arguments): (Vec<String>, _, _, _) =
            (next(), next(), next(), next());
        Case { title: heading.into(), script: format!("{script}\n"), variables, options, arguments }
    };
    include_str!("forms.txt").split("\n=== ").skip(1).map(form).collect()
}

struct Dice(u64);

impl Dice {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        choices[(self.0 >> 33) as usize % choices.len()]
    }

    /// As `pick`, but most often nothing.
    fn maybe<'a>(&mut self, choices: &[&'a str]) -> Option<&'a str> {
        (self.pick(&["", "", "yes"]) == "yes").then(|| self.pick(choices))
    }
}

fn generated(seed: u64) -> Case {
    let mut dice = Dice(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mut lines = vec![
        dice.pick(&[
            "#!/bin/bash",
            "#!/bin/bash -e",
            "#!/bin/sh",
            "#!/usr/bin/env bash",
            "#! /bin/bash -u",
        ])
        .to_owned(),
    ];
    let groups: [&[&str]; 12] = [
        &[
            "-p small",
            "--partition=debug",
            "-p small-g --gpus-per-node=1",
            "--part small-g --gres=gpu:2 -N1",
        ],
        &["-n 2", "-n2 -c 2", "--ntasks-per-node=2", "--cpus-per-task=3"],
        &["-t 5", "--time=0-0:10", "--time 00:02:30", "-t3"],
        &["--mem=300M", "--mem-per-cpu 50", "--mem 1G # plenty"],
        &["-J name", "--job-name='two words'", "--job-name=\"a|b=c\"", "-Jünï"],
        &[
            "-o out.txt",
            "--output=%x-%j.out",
            "-o sub/%j.log -e sub/%j.err",
            "-o /dev/null",
            "-e errors",
        ],
        &["--comment=mine", "--comment='x # y'", "-A lab", "--mail-type=END --mail-user=nobody"],
        &["--export=ALL,EXTRA=1", "--export=NONE", "--export=GIVEN,PATH", "--get-user-env"],
        &["--chdir=sub", "-D ."],
        &["--no-requeue", "--requeue", "--nice=5", "--signal=B:USR1@30", "--open-mode=append"],
        &[
            "--hint=nomultithread",
            "--distribution=cyclic",
            "--kill-on-invalid-dep=yes",
            "-Q",
            "--parsable",
        ],
        &["", "", "", "--array=1-2"],
    ];
    for group in groups {
        let Some(options) = dice.maybe(group) else { continue };
        lines.extend(
            dice.maybe(&["", "# A comment, with é.", "##SBATCH --nodes=99"]).map(String::from),
        );
        lines.push(format!("#SBATCH {options}"));
    }
    let is_array = lines.iter().any(|line| line.contains("--array"));
    // The tasks of an array would write one file in any order, and `sub` has no `sub`.
    let moves = lines.iter().any(|line| line.contains("--chdir"));
    lines.retain(|line| {
        let is_shared = is_array && (line.contains(" -e") || line.contains("out.txt"));
        !(is_shared || moves && line.contains("sub/"))
    });
    let commands = [
        "echo \"$# [$*] $(basename \"$0\") $PWD\"",
        "echo to stderr >&2",
        "\"$SLURM_SUBMIT_DIR/app\" \"${GIVEN:-none}\" >\"result-$SLURM_JOB_ID\"",
        "srun -n1 --export=ALL \"$SLURM_SUBMIT_DIR/app\"",
        "\"$SLURM_SUBMIT_DIR/app\" & wait",
        "mkdir -p \"made/$SLURM_JOB_ID\" && cp \"$0\" \"made/$SLURM_JOB_ID/script\"",
        "ls /proc/self/fd; cat; umask; grep -E '^Sig(Blk|Ign)' /proc/self/status",
        "false || echo recovered",
    ];
    lines.extend((0..3).map(|_| dice.pick(&commands).to_owned()));
    lines.extend(dice.maybe(&["exit 0", "exit 3"]).map(String::from));
    let words = |text: Option<&str>| {
        Vec::from_iter(text.iter().flat_map(|it| it.split(';')).map(String::from))
    };
    Case {
        title: format!("seed {seed}"),
        script: lines.join("\n") + "\n",
        variables: words(dice.maybe(&[
            "GIVEN=a b",
            "SBATCH_TIMELIMIT=7;GIVEN=$x",
            "SBATCH_JOB_NAME=from-variable",
            "SBATCH_ACCOUNT=other",
            "SLURM_HINT=nomultithread",
        ])),
        options: words(dice.maybe(&[
            "--time=9",
            "--job-name=flag;--comment=from a flag",
            "--ntasks=3",
            "--account=third;--nice=3",
        ])),
        arguments: words(dice.maybe(&["one", "two words;;--flag", "$HOME;*;'", "--json;-h"])),
    }
}

/// Writes the case into `folder`, and returns the bash that submits it there.
fn prepare(sandbox: &Sandbox, case: &Case, folder: &str, is_plain: bool) -> String {
    let (head, last) = case.script.trim_end().rsplit_once('\n').unwrap();
    let save = match case.script.contains("python3\n") {
        true => {
            "open('variables', 'w').write('\\0'.join(f'{k}={v}' for k, v in os.environ.items()))"
        }
        false => "env -0 >\"variables-${SLURM_ARRAY_TASK_ID:-}\"",
    };
    let path = sandbox.path().join(folder);
    std::fs::create_dir_all(path.join("sub")).unwrap();
    std::fs::write(path.join("job.slurm"), format!("{head}\n{save}\n{last}\n")).unwrap();
    std::fs::write(path.join("settings"), "SIZE=3\n").unwrap();
    std::os::unix::fs::symlink("/bin/echo", path.join("app")).unwrap();
    let quoted = |words: &[String]| shlex::try_join(words.iter().map(String::as_str)).unwrap();
    let flag = |option: &String| match option.split('=').next().unwrap() {
        "--partition" | "--nodes" | "--account" | "--time" | "--ntasks" | "--mem" => option.clone(),
        _ => format!("--sbatch={option}"),
    };
    let (options, arguments) = (quoted(&case.options), quoted(&case.arguments));
    let call = match is_plain {
        true => format!("sbatch {options} job.slurm {arguments} || exit"),
        false => format!(
            "sortie run --detach {} job.slurm -- {arguments} 2>../last || {{ cat ../last >&2; exit 1; }}",
            quoted(&Vec::from_iter(case.options.iter().map(flag)))
        ),
    };
    format!("(cd {folder}; env {} {call}) </dev/null >/dev/null\n", quoted(&case.variables))
}

/// Hides what must differ between two jobs: their ids, their nodes and the folders of their scripts. Backfilling also
/// turns no time limit into a year.
fn masked(text: &str) -> String {
    static PATTERN: std::sync::LazyLock<Regex> = std::sync::LazyLock::new(|| {
        Regex::new(
            r"\S*/slurm_script|700\d{4}|UNLIMITED|365-00:00:00|\b(nid|n|g)(\d{4,}|\[[\d,-]+\])|/(plain|sortie)/",
        )
        .unwrap()
    });
    PATTERN.replace_all(text, "*").into_owned()
}

/// Each file in `folder`, and each saved variable, with its contents.
fn files_in(folder: &Path) -> BTreeMap<String, Vec<String>> {
    let mut found: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for entry in
        walkdir::WalkDir::new(folder).into_iter().flatten().filter(|it| it.file_type().is_file())
    {
        let name = masked(&entry.path().strip_prefix(folder).unwrap().to_string_lossy());
        let text = masked(&String::from_utf8_lossy(&std::fs::read(entry.path()).unwrap()));
        if !name.contains("variables") {
            found.entry(name).or_default().push(text);
            continue;
        }
        for (variable, value) in text.split('\0').filter_map(|it| it.split_once('=')) {
            let is_free =
                OF_THE_PROCESS.split(' ').any(|it| variable.split("_HET_").next() == Some(it));
            found.insert(
                format!("{name}: {variable}"),
                vec![if is_free { "*" } else { value }.into()],
            );
        }
    }
    found.values_mut().for_each(|texts| texts.sort());
    found
}

/// The fields of each job in `listing` that was submitted from `folder`.
fn requests_from(listing: &str, folder: &Path) -> BTreeMap<String, Vec<String>> {
    let key = Regex::new(r"(?:^|\s)([A-Z][\w:/]*)=").unwrap();
    let is_from = |job: &&str| {
        ["\n", "/"].iter().any(|end| job.contains(&format!("WorkDir={}{end}", folder.display())))
    };
    let mut fields: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for job in listing.split("\n\n").filter(is_from) {
        for (name, value) in key.captures_iter(job).zip(key.split(job).skip(1)) {
            let is_free = OF_THE_MOMENT.split(' ').any(|it| it == &name[1]);
            fields.entry(name[1].into()).or_default().push(if is_free {
                "*".into()
            } else {
                masked(value.trim())
            });
        }
    }
    fields.values_mut().for_each(|values| values.sort());
    fields
}

#[test]
fn a_script_gets_the_request_the_variables_and_the_files_that_sbatch_gives_it() {
    let cluster = Cluster::private("FirstJobId=7000001\nMinJobAge=3000");
    let sandbox = on(&cluster);
    let number = std::env::var("SORTIE_TEST_SCRIPTS").map_or(GENERATED, |it| it.parse().unwrap());
    let cases = Vec::from_iter(forms().into_iter().chain((0..number).map(generated)));
    let mut submissions = String::new();
    for (number, case) in cases.iter().enumerate() {
        for side in ["plain", "sortie"] {
            submissions += &prepare(&sandbox, case, &format!("{side}/{number}"), side == "plain");
        }
    }
    sandbox.write("submit", submissions);
    sandbox.bash("source submit").success();
    // A newer Slurm that is not run by root holds or cancels each job that asks for a login's environment.
    wait_until("the jobs have ended", || {
        let reasons = sandbox.run("squeue", ["-h", "-o", "%r"]).success().stdout;
        reasons.lines().all(|reason| reason.replace('_', " ").contains("user env retrieval failed"))
    });
    let listing = sandbox.run("scontrol", ["show", "job"]).success().stdout;
    let mut differences = Vec::new();
    for (number, case) in cases.iter().enumerate() {
        let [plain, ours] = ["plain", "sortie"].map(|side| {
            let folder = sandbox.path().join(format!("{side}/{number}"));
            let mut all = requests_from(&listing, &folder);
            all.extend(files_in(&folder));
            all
        });
        let is_seen = |wanted: &str| plain.keys().any(|name| name.contains(wanted));
        let is_held = plain
            .get("JobState")
            .is_some_and(|states| ["PENDING", "CANCELLED"].contains(&&*states[0]));
        assert!(
            is_seen("NumCPUs") && (is_held || is_seen(": SLURM_JOB_NAME")),
            "{case:#?} did not run: {plain:#?}"
        );
        let names = plain.keys().chain(ours.keys().filter(|name| !plain.contains_key(*name)));
        for name in names.filter(|name| plain.get(*name) != ours.get(*name)) {
            differences.push(format!(
                "{}: {name}: {:?} became {:?}",
                case.title,
                plain.get(name),
                ours.get(name)
            ));
        }
    }
    assert!(forms().len() >= 20 && differences.is_empty(), "{}", differences.join("\n"));

    // Each job is one run, which has passed exactly if Slurm has completed it.
    let runs = sandbox.runs("status --all");
    let ended = sandbox.run("squeue", ["-h", "-r", "-t", "all", "-o", "%i %T %Z"]).success().stdout;
    let ours = ended.lines().filter(|line| line.contains("/sortie/") && !line.contains("+1 "));
    let mut expected = Vec::from_iter(ours.map(|line| {
        let state = match line.split(' ').nth(1) {
            Some("COMPLETED") => "passed",
            Some("PENDING") => "pending",
            Some("CANCELLED") => "cancelled",
            _ => "failed",
        };
        format!("{} {state}", line.split([' ', '+']).next().unwrap())
    }));
    let mut found =
        Vec::from_iter(runs.iter().map(|run| format!("{} {}", id(run), text(&run["state"]))));
    expected.sort();
    found.sort();
    assert_eq!(found, expected);
}
