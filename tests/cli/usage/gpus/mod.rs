//! The sampler on GPUs: a written tree of AMD's driver, and a stand-in for NVIDIA's library.

mod amd;
mod idle;
mod nvidia;

use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;

use crate::support::{Background, Sandbox, repository, wait_until};

/// A run whose program, `solver`, goes on until the test has seen enough of it.
struct HeldRun {
    sandbox: Sandbox,
    sortie: Background,
}

fn source(name: &str) -> PathBuf {
    repository().join("tests/cli/usage/gpus").join(name)
}

/// A folder of the sandbox outside its project, for what stands for the machine.
fn outside(sandbox: &Sandbox, name: &str) -> PathBuf {
    sandbox.path().with_file_name(name)
}

/// Writes `job.sh`.
fn write_script(sandbox: &Sandbox, directives: &str, command: &str) {
    let common = "--output=../job.out --time=10 --mem=1G";
    sandbox.script("job.sh", &format!("#SBATCH {common} {directives}\n{command}\n"));
}

impl HeldRun {
    /// `words` follow `sortie --json run`.
    fn start(mut sandbox: Sandbox, words: &str) -> Self {
        let solver = outside(&sandbox, "bin/solver");
        sandbox.run("cc", [source("solver.c"), "-o".into(), solver]).success();
        sandbox.env("RELEASE", outside(&sandbox, "release"));
        let sortie = sandbox.spawn(["--json", "run"].into_iter().chain(words.split_whitespace()));
        Self { sandbox, sortie }
    }

    /// Waits until the run's `usage` so far `is_enough`, and returns that.
    fn wait_for(&self, is_enough: impl Fn(&Value) -> bool) -> Value {
        let mut usage = Value::Null;
        wait_until("the run has been sampled", || {
            assert!(self.sortie.stdout().is_empty(), "it has ended: {}", self.sortie.stdout());
            std::thread::sleep(Duration::from_millis(700));
            usage = self.sandbox.sortie(["--json", "status"]).json()["runs"][0]["usage"].clone();
            is_enough(&usage)
        });
        usage
    }

    /// Lets the program end, and returns the run, which must have passed.
    fn end_with_status(self, status: i32) -> Value {
        self.end_and_keep(status).1
    }

    /// As `end_with_status`, for a caller that still uses the sandbox's files.
    fn end_and_keep(self, status: i32) -> (Sandbox, Value) {
        std::fs::write(outside(&self.sandbox, "release"), "").unwrap();
        let outcome = self.sortie.wait().status(status);
        let run = outcome.json()["runs"][0].take();
        assert_eq!(run["state"], "passed", "{outcome}");
        (self.sandbox, run)
    }

    /// The run's `usage`, once what it has so far `is_enough`.
    fn usage_once(self, is_enough: impl Fn(&Value) -> bool) -> Value {
        self.wait_for(is_enough);
        self.end_with_status(0)["usage"].take()
    }
}

fn gpus(usage: &Value) -> &[Value] {
    usage["gpus"].as_array().map_or(&[], Vec::as_slice)
}

fn has_lasted(usage: &Value, seconds: f64) -> bool {
    usage["sampled_seconds"].as_f64() >= Some(seconds)
}

fn knows_all_gpus(usage: &Value) -> bool {
    let is_known = |gpu: &Value| gpu["busy_percent"].is_number();
    has_lasted(usage, 3.0) && !gpus(usage).is_empty() && gpus(usage).iter().all(is_known)
}

/// The mean power that the run's energy stands for.
fn watts(usage: &Value) -> Option<f64> {
    Some(usage["energy_joules"].as_f64()? / usage["sampled_seconds"].as_f64()?)
}

#[track_caller]
fn assert_near(got: Option<f64>, expected: f64, share: f64) {
    assert!(
        got.is_some_and(|got| (got / expected - 1.0).abs() < share),
        "{got:?} is not {expected}"
    );
}
