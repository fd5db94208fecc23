//! `compare`, `report` and validated sites, on real runs.

mod compare;
mod report;
mod scores;
mod sites;

use crate::support::Sandbox;

/// A project whose job `j` runs `body` in bash, with the further `keys`. In `body`, `$n` counts the
/// runs from 0.
fn project(body: &str, keys: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.script("program", &format!("n=$((${{PWD##*-}} - 1))\n{body}"));
    sandbox.recipe(&format!("name = 'p'\n[job.j]\nlaunch = false\n{keys}"));
    sandbox
}
