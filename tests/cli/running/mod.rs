//! `run` and the commands around it, from a checkout to a verdict.

mod allocation;
mod arrays;
mod builds;
mod containers;
mod examples;
mod faults;
mod from;
mod init_python;
mod interruptions;
mod local;
mod long_runs;
mod many_runs;
mod modules;
mod network;
mod newcomers;
mod packages;
mod profilers;
mod recipes;
mod resuming;
mod side_by_side;
mod sites;
mod slurm;
mod stale;
mod sweeps;
mod training;
mod until;

use std::path::PathBuf;

use serde_json::Value;

use crate::support::{Outcome, Sandbox, wait_until};

/// A program that prints `WORD` from `word.h`, and so shows which source it was built from.
pub const MAIN_C: &str =
    "#include <stdio.h>\n#include \"word.h\"\nint main(void) { puts(\"word = \" WORD); }\n";

impl Sandbox {
    pub fn recipe(&self, text: &str) -> &Self {
        self.write("sortie.toml", text);
        self
    }

    /// Runs sortie with `words` split at spaces.
    #[track_caller]
    pub fn call(&self, words: &str) -> Outcome {
        self.sortie(words.split_whitespace())
    }

    /// The runs that `sortie WORDS --json` reports, whatever its exit status.
    #[track_caller]
    pub fn runs(&self, words: &str) -> Vec<Value> {
        let outcome = self.sortie(["--json"].into_iter().chain(words.split_whitespace()));
        let runs = outcome.json()["runs"].as_array().cloned();
        runs.unwrap_or_else(|| panic!("no runs from `{words}`:\n{}", outcome.stderr))
    }

    /// The last of those runs.
    #[track_caller]
    pub fn one(&self, words: &str) -> Value {
        self.runs(words).pop().expect("a run")
    }

    /// The runs that `name` means, once they have all ended.
    #[track_caller]
    pub fn ended(&self, name: &str) -> Vec<Value> {
        let mut runs = Vec::new();
        wait_until("the runs to end", || {
            runs = self.runs(&format!("status {name}"));
            runs.iter().all(|run| run["state"] != "pending" && run["state"] != "running")
        });
        runs
    }

    /// A program that says `ready`, waits, and on TERM prints the right answer and exits 0.
    pub fn write_graceful_program(&self) {
        self.script(
            "graceful",
            "trap 'echo answer = 42; exit 0' TERM\necho ready\nwhile :; do sleep 0.2; done",
        );
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

pub fn file_of(run: &Value, name: &str) -> PathBuf {
    PathBuf::from(text(&run["dir"])).join(name)
}

/// Without the remark that the test cluster draws from srun, since it cannot bind.
pub fn output_of(run: &Value) -> String {
    let output = std::fs::read_to_string(file_of(run, "job.out")).unwrap_or_default();
    output
        .split_inclusive('\n')
        .filter(|line| !line.contains("lacks support for cpu binding"))
        .collect()
}

#[track_caller]
pub fn wait_for_output(run: &Value, wanted: &str) {
    wait_until(wanted, || output_of(run).contains(wanted));
}

#[track_caller]
pub fn assert_state(run: &Value, state: &str, reason: &str) {
    let fits = run["state"] == state && run["reason"].as_str().unwrap_or_default().contains(reason);
    assert!(fits, "expected {state} ({reason}):\n{run:#}\n{}", output_of(run));
}

#[track_caller]
pub fn assert_passed(run: &Value) {
    assert_state(run, "passed", "");
}
