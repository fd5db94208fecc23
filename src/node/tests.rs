//! What the tests of topologies and placements share.

use std::io::Write;
use std::path::{Path, PathBuf};

/// The path of `name` among the cases from other projects, which may lie beside the checkout.
/// When it is absent, says that the calling test is skipped.
pub fn outside_case(name: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/cases").join(name);
    if !path.exists() {
        let test = std::thread::current();
        let line = format!("skipped {}: {} is absent\n", test.name().unwrap_or(""), path.display());
        // The test harness captures `eprintln!`, but not a direct write.
        std::io::stderr().write_all(line.as_bytes()).unwrap();
        return None;
    }
    Some(path)
}
