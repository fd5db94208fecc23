//! `sortie run SCRIPT`: a person's own batch script.

mod lifetime;
mod refusals;
mod same_as_sbatch;
mod verdicts;

use serde_json::Value;

use crate::running::{assert_passed, assert_state, file_of, output_of, text, wait_for_output};
use crate::support::{Cluster, Sandbox, wait_until};

/// A sandbox on `cluster` whose jobs may write in the project, as people's scripts do.
fn on(cluster: &Cluster) -> Sandbox {
    let sandbox = Sandbox::on(cluster);
    sandbox.may_change("");
    sandbox
}

fn id(run: &Value) -> &str {
    text(&run["scheduler_id"])
}
