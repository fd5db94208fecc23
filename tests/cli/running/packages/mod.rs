//! Shipped packages, GPU targets, pip and Spack. The long builds are under `dev/acceptance`.

mod applications;
mod gpus;
mod python;
mod shipped;
mod spack;

use super::*;

impl Sandbox {
    /// What a dry run of the build says that it would do.
    #[track_caller]
    fn rehearsed(&self, words: &str) -> String {
        self.call(&format!("build --dry-run {words}")).success().stderr
    }

    /// The prefix of the package that `build` lists last.
    #[track_caller]
    fn last_prefix(&self, words: &str) -> PathBuf {
        let built = self.call(&format!("build --json {words}")).success().json();
        text(&built["packages"].as_array().unwrap().last().unwrap()["prefix"]).into()
    }
}

/// The commands for one package, of all that a dry run shows.
#[track_caller]
fn commands_of<'a>(package: &str, rehearsal: &'a str) -> &'a str {
    let (_, rest) = rehearsal.split_once(&format!("Would build {package} ")).expect(rehearsal);
    rest.split("Would ").next().unwrap()
}

#[track_caller]
fn assert_holds(text: &str, wanted: &[&str]) {
    for part in wanted {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}
