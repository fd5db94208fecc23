//! The user's files are safe, what runs is what was submitted, no job is out of sight, and what was
//! private stays so.

mod cleaning;
mod edits;
mod frozen;
mod inputs;
mod lammps;
mod privacy;
mod rebuilds;
mod sight;

use std::path::PathBuf;

use serde_json::Value;

use crate::running::{assert_passed, file_of, output_of};
use crate::support::Sandbox;

/// A program that prints the macro `V`.
const PRINTS_V: &str = "#include <stdio.h>\nint main(void) { printf(\"v = %d\\n\", V); }\n";
const GIT: &str = "git -c user.name=a -c user.email=a@example.org";

impl Sandbox {
    /// A path beside the project.
    fn outside(&self, name: &str) -> PathBuf {
        self.path().with_file_name(name)
    }

    /// The job `gate`, which others wait for as for a queue, until `open_gate`.
    fn gate(&self) -> String {
        let open = self.outside("open");
        format!(
            "[job.gate]\ncommand = \"bash -c 'until [ -e {} ]; do sleep 0.05; done'\"\n",
            open.display()
        )
    }

    fn open_gate(&self) {
        self.write("../open", "");
    }

    #[track_caller]
    fn commit(&self) -> String {
        let script = format!("git init -q; git add -A; {GIT} commit -qm state; git rev-parse HEAD");
        self.bash(&script).success().stdout.trim().to_owned()
    }

    /// What the last run of `sortie run WORDS` printed, once it has passed.
    #[track_caller]
    fn printed(&self, words: &str) -> String {
        let run = self.one(&format!("run {words}"));
        assert_passed(&run);
        output_of(&run).trim().to_owned()
    }
}

fn record_of(run: &Value) -> Value {
    serde_json::from_slice(&std::fs::read(file_of(run, "run.json")).unwrap()).unwrap()
}
