//! The targets of `dev/fuzz`. They are built with the tests too, which run them on `tests/seeds`.
//!
//! A target gives its input to a group of parsers, uses the result as a command would, and panics
//! where that is wrong. It returns whether the input was understood, which a seed must be.

mod binaries;
mod logs;
mod projects;
mod texts;

use std::path::PathBuf;
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::diagnostic::{Result, Severity};
use crate::host::Environment;

type Target = fn(&[u8]) -> bool;

const TARGETS: [(&str, Target); 8] = [
    ("logs", logs::log),
    ("scripts", texts::script),
    ("options", texts::options),
    ("slurm", crate::slurm::fuzz::replies),
    ("lists", texts::lists),
    ("binaries", binaries::binary),
    ("topologies", texts::topology),
    ("projects", projects::recipe_or_output),
];

/// libFuzzer's way in. `FUZZ_TARGET` names the target.
#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
unsafe extern "C" fn try_input(start: *const u8, length: usize) -> i32 {
    static CHOSEN: LazyLock<Target> = LazyLock::new(|| {
        let environment = Environment::of_this_process();
        let named = TARGETS.iter().find(|(name, _)| environment.get("FUZZ_TARGET") == Some(name));
        named.expect("FUZZ_TARGET names a target").1
    });
    // SAFETY: libFuzzer passes a buffer of that length, also when it is empty.
    CHOSEN(unsafe { std::slice::from_raw_parts(start, length) });
    0
}

thread_local! {
    static SCRATCH: TempDir = TempDir::new().unwrap();
}

/// For the parsers that read from a file.
fn as_file(name: &str, input: &[u8]) -> PathBuf {
    let path = SCRATCH.with(|folder| folder.path().join(name));
    std::fs::write(&path, input).unwrap();
    path
}

/// A refusal must be fit to show, wherever in the input it points.
fn accepted<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| assert!(!error.render(Severity::Error).is_empty())).ok()
}

#[test]
fn each_target_understands_its_seeds() {
    let seeds = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/seeds");
    let mut names = TARGETS.map(|(name, _)| name);
    names.sort_unstable();
    assert_eq!(crate::host::glob::names_in(&seeds), names, "dev/fuzz runs one for each folder");
    for (name, target) in TARGETS {
        for seed in crate::host::glob::matching(&seeds.join(name).join("*")) {
            assert!(target(&std::fs::read(&seed).unwrap()), "{}", seed.display());
        }
        assert!(!target(b"\0"), "{name}");
    }
}
