//! sortie takes a scientific code from a checkout to a verified run on a Slurm GPU cluster.
//!
//! `docs/architecture.md` describes the layers, and `tests/cli/layers.rs` holds their order.

mod binary;

mod check;

mod cli;

mod diagnostic;

mod explain;

mod host;

mod node;

mod place;

mod rank;

mod report;

mod shape;

mod site;

mod slurm;

fn main() -> std::process::ExitCode {
    cli::main()
}
