//! Random edits of generated projects, after each of which the build must behave as a fresh one.
//!
//! Each seed is one project and one sequence of edits. `dev/edits` runs more seeds than CI does.

mod project;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::running::output_of;
use crate::support::Sandbox;
use project::{Edit, Language, Project, System};

/// One for each language with each build system.
const SEEDS_IN_CI: u64 = 9;
const EDITS: usize = 5;

/// Writes the files of `project` that differ from `written`, and removes those that it has no more.
fn write(
    sandbox: &mut Sandbox,
    project: &Project,
    written: &mut BTreeMap<String, String>,
    backdates: bool,
) {
    let files = project.files(&sandbox.outside("outside"));
    for name in written.keys().filter(|name| !files.contains_key(*name)) {
        sandbox.as_user(|| std::fs::remove_file(sandbox.path().join(name))).unwrap();
    }
    for (name, text) in files.iter().filter(|(name, text)| written.get(*name) != Some(text)) {
        let path = sandbox.write(name, text);
        // A file that is put back from an archive has an old time.
        if backdates && written.contains_key(name) {
            let old = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_500_000_000);
            sandbox.as_user(|| std::fs::File::open(path)?.set_modified(old)).unwrap();
        }
    }
    sandbox.env("VARIABLE", project.variable.to_string());
    *written = files;
}

/// What the program prints, or `None` if the build fails; and what sortie said.
fn behaviour(sandbox: &Sandbox) -> (Option<String>, String) {
    let outcome = sandbox.call("run --json");
    let printed = (outcome.status != 2).then(|| output_of(&outcome.json()["runs"][0]));
    (printed.map(|text| Vec::from_iter(text.split_whitespace()).join(" ")), outcome.stderr)
}

/// Returns how many of its builds were incremental.
fn try_seed(seed: u64) -> usize {
    let mut runner =
        TestRunner::new(Config { rng_seed: RngSeed::Fixed(seed), ..Config::default() });
    let batch = (prop::collection::vec(Edit::any(), 1..=2), any::<bool>());
    let choices = (any::<[bool; 3]>(), prop::collection::vec(batch, EDITS));
    let (style, batches) =
        proptest::strategy::ValueTree::current(&choices.new_tree(&mut runner).unwrap());
    let mut project =
        Project::new(Language::ALL[seed as usize % 3], System::ALL[seed as usize / 3 % 3], style);
    let (mut sandbox, mut written, mut incremental) = (Sandbox::new(), BTreeMap::new(), 0);
    let mut story = format!("seed {seed}: {project:?}\n");
    for (edits, backdates) in [(Vec::new(), false)].into_iter().chain(batches) {
        edits.iter().for_each(|edit| project.apply(*edit));
        write(&mut sandbox, &project, &mut written, backdates);
        let (printed, said) = behaviour(&sandbox);
        story += &format!("--- {edits:?}\n{said}");
        assert_eq!(printed, project.expected(), "{story}");
        incremental += usize::from(said.contains("(source changed)") && !said.contains("afresh"));
        project.apply(Edit::Mend);
    }
    // The expectations hold for a build in an empty store too, which shows that they are a fresh one's.
    write(&mut sandbox, &project, &mut written, false);
    let last = behaviour(&sandbox).0;
    let empty = sandbox.outside("empty");
    assert_eq!(behaviour(sandbox.env("SORTIE_HOME", empty)).0, last, "{story}");
    assert_eq!(last, project.expected(), "{story}");
    incremental
}

#[test]
fn an_incremental_build_behaves_as_a_fresh_one() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let (first, count) =
        (number("FIRST_SEED").unwrap_or(0), number("SEEDS").unwrap_or(SEEDS_IN_CI));
    let (next, incremental) = (AtomicUsize::new(first as usize), AtomicUsize::new(0));
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed) as u64);
        for seed in seeds.take_while(|seed| *seed < first + count) {
            incremental.fetch_add(try_seed(seed), Ordering::Relaxed);
            println!("seed {seed} passed");
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get())
            .for_each(|_| drop(scope.spawn(work)));
    });
    let incremental = incremental.into_inner();
    println!("{count} sequences of {EDITS} edits, of whose builds {incremental} were incremental");
    assert!(count < SEEDS_IN_CI || incremental as u64 >= count);
}
