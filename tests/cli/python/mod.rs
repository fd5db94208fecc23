//! Python programs: their project, their ranks, and the real PyTorch and JAX.

mod frameworks;
mod project;
mod ranks;

use std::path::PathBuf;

use serde_json::Value;

use crate::support::{Outcome, Sandbox};

/// A run that has ended.
struct Ended {
    dir: PathBuf,
    output: String,
    /// What sortie itself said.
    talk: String,
}

impl Ended {
    #[track_caller]
    fn of(outcome: Outcome) -> Self {
        let run: Value = outcome.json()["runs"][0].take();
        let dir = PathBuf::from(run["dir"].as_str().unwrap());
        let output = std::fs::read_to_string(dir.join("job.out")).unwrap();
        Self { dir, output, talk: outcome.stderr }
    }

    /// The rest of each line that starts with `tag`, in order.
    fn lines(&self, tag: &str) -> Vec<&str> {
        let tagged = self.output.lines().filter_map(|line| line.strip_prefix(tag));
        let mut lines = Vec::from_iter(tagged.map(str::trim));
        lines.sort_unstable();
        lines
    }

    #[track_caller]
    fn read(&self, name: &str) -> String {
        fs_err::read_to_string(self.dir.join(name)).unwrap()
    }
}

fn sortie(sandbox: &Sandbox, line: &str) -> Outcome {
    sandbox.sortie(["--json".to_owned()].into_iter().chain(shlex::split(line).unwrap()))
}

/// Runs `sortie run WORDS`, which must pass.
#[track_caller]
fn passed(sandbox: &Sandbox, words: &str) -> Ended {
    Ended::of(sortie(sandbox, &format!("run {words}")).success())
}
