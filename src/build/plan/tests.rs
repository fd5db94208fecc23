//! Plans and scripts for made-up facts. They need no store, no compiler and no cluster.

use std::path::Path;
use std::rc::Rc;

use serde_json::json;

use super::*;
use crate::build::step::{BuildStep, StepSource};
use crate::build::tree::Tree;
use crate::build::{PackageNode, Software};
use crate::host::Document;

/// The trace of a make that compiled `a.c` and `b.c`, which includes `b.h`, and linked `app`.
fn trace() -> Trace {
    let names = ["Makefile", "a.c", "b.c", "b.h", "a.o", "b.o", "app"];
    let did = |reads: &[usize], writes: &[usize]| json!({ "reads": reads, "writes": writes, "listed": [] });
    let task = |reads, writes| {
        json!({
            "did": did(reads, writes), "is_done": true, "was_done": true,
            "uses_prefix": false, "folders": [],
        })
    };
    let trace = json!({
        "paths": names.map(|name| format!("work/{name}")),
        "tasks": { "a": task(&[1], &[4]), "b": task(&[2, 3], &[5]), "app": task(&[4, 5], &[6]) },
        "tool": did(&[0], &[]), "script": did(&[], &[]), "closing": did(&[], &[]),
        "probed": [], "absent": [], "bookkeeping": [], "outputs": {}, "missing": [],
        "wildcards": [], "doubt": null, "has_succeeded": true,
    });
    serde_json::from_value(trace).unwrap()
}

fn edited(name: &str, can_be_incremental: bool) -> TreeContents {
    let changes = Changes { edited: vec![format!("work/{name}")], ..Changes::default() };
    let (trace, outside, removed, products) = (trace(), Default::default(), "".into(), "".into());
    let edits = Edits { trace, changes, can_be_incremental, outside, removed, products };
    TreeContents::Traced(Box::new(edits))
}

fn old() -> FinishedBuild {
    FinishedBuild { prefix: "old".into(), searched: Vec::new(), stamp: None }
}

fn describe(plan: PackagePlan) -> String {
    let (verb, BuildPlan { method, reason, prefix, previous }) = match plan {
        PackagePlan::UpToDate(build) => return format!("keep {}", build.prefix.display()),
        PackagePlan::Reuse(build, _) => return format!("reuse {}", build.prefix.display()),
        PackagePlan::Build(build) => ("build", build),
        PackagePlan::NeedsJob(build) => ("have a job build", build),
    };
    let method = match method {
        BuildMethod::Afresh => "from nothing".into(),
        BuildMethod::Resume(_) => "from where it stopped".into(),
        BuildMethod::Incremental(edits, redo) => {
            format!("remaking [{}]", Vec::from_iter(redo.paths(&edits.trace)).join(" "))
        }
    };
    let fallback = previous.map(|build| format!(", or keep {}", build.prefix.display()));
    format!("{verb} {} {method} ({reason}){}", prefix.display(), fallback.unwrap_or_default())
}

#[test]
fn the_plan_for_each_state_of_a_package() {
    use LastBuild::{Current, Missing, OfOtherSource, Stale};
    use TreeContents::{Resumable, Unusable};
    let cases = [
        ("current", Current(old()), Unusable, false),
        ("current, on a login node", Current(old()), Unusable, true),
        ("never built", Missing, Unusable, false),
        ("never built, on a login node", Missing, Unusable, true),
        ("stopped", Missing, Resumable(Box::default()), false),
        ("edited, untraced", OfOtherSource(old()), Unusable, false),
        ("README edited", OfOtherSource(old()), edited("README", true), false),
        ("README edited, on a login node", OfOtherSource(old()), edited("README", true), true),
        ("README edited after a failure", Stale(old()), edited("README", true), false),
        ("header edited", OfOtherSource(old()), edited("b.h", true), false),
        ("header edited, on a login node", OfOtherSource(old()), edited("b.h", true), true),
        ("header edited, built by a script", OfOtherSource(old()), edited("b.h", false), false),
        ("makefile edited", OfOtherSource(old()), edited("Makefile", true), false),
    ];
    let lines = cases.map(|(title, last_build, tree, belongs_elsewhere)| {
        let (reason, prefix) = ("why".into(), "new".into());
        let facts = PackageFacts { last_build, tree, reason, prefix, belongs_elsewhere };
        format!("{title}: {}\n", describe(facts.plan()))
    });
    insta::assert_snapshot!(lines.concat());
}

/// A downloaded package with the given keys, for a toolchain that has no modules.
fn step(keys: &str) -> BuildStep {
    let document = Document::parse("sortie.toml", keys).unwrap();
    let package = document.decode().unwrap();
    let node = PackageNode { name: "lib".into(), package, document, ..PackageNode::default() };
    let toolchain = "name = 'plain'\nbackend = 'cpu'\nmodules = []\nmodule_reset = 'keep'\n\
                     needs = []\nenv = {}\nprovides = {}";
    let software = Software {
        python: None,
        toolchain: toml::from_str(toolchain).unwrap(),
        setup: Default::default(),
        loaded: None,
        mpi: None,
        needs_mpi: false,
        packages: Vec::new(),
        placeholders: Default::default(),
        spack: None,
    };
    let system = node.declared_system().unwrap();
    let mut step = BuildStep {
        node: Rc::new(node),
        system,
        source: StepSource::Empty,
        root: "/nonexistent/sources/lib".into(),
        subdir: PathBuf::new(),
        software,
        compilers: Default::default(),
        inputs: Default::default(),
        tree: Tree { folder: "/store/trees/lib".into() },
        jobs_use_tree: false,
        downloads: "/store/sources/pip".into(),
        key: String::new(),
        jobs: 4,
    };
    step.set_system(system);
    step
}

#[test]
fn the_commands_that_a_dry_run_shows_for_each_build_system() {
    let packages = [
        "system = 'cmake'\noptions = { USE_X = true, DATA = '{source}/data' }\ncxxflags = '-O3'",
        "system = 'make'\ntargets = ['a', 'b']\noptions = { ARCH = 'linux' }\nbefore = 'cp m Makefile'",
        "system = 'autotools'\noptions = { shared = false, with-x = '/x', CC = 'gcc' }",
        "script = './install {prefix}'\noptions = { LEVEL = 2 }\nenv = { ROOT = '{build}' }",
    ];
    let summaries = packages.map(|keys| step(keys).summary(Path::new("/store/lib")).unwrap());
    insta::assert_snapshot!(summaries.join("\n----\n"));
}
