//! Which Python environment a job gets, and how it is built, with the real uv and micromamba.

mod active;
mod conda;
mod locks;
mod requirements;

use std::path::{Path, PathBuf};

use crate::support::{Cluster, Sandbox, require, tools_dir};

/// Prints the version of each module that it is given, or that the module is absent.
const SHOW: &str = r#"import importlib, os, sys
for name in sys.argv[1:]:
    try:
        print(name, os.environ.get(name) if name.isupper() else importlib.import_module(name).VERSION)
    except ImportError:
        print(name, "absent")
"#;

/// Functions for a test's bash. The indexes lie in the home folder, outside the project.
const FUNCTIONS: &str = r#"
set -e
wheel() { /usr/bin/python3 ~/index.py wheel ~/wheels "$@"; }
package() { /usr/bin/python3 ~/index.py conda ~/channel "$@"; }
serve() {
    exec 7< <(exec /usr/bin/python3 ~/index.py serve ~ 2>/dev/null)
    trap "kill $!" EXIT
    read -r port <&7
}
"#;

/// A project with `show.py`, whose `PATH` has the system's programs and the `tools` alone.
fn project(mut sandbox: Sandbox, tools: &[&str]) -> Option<Sandbox> {
    let bin = sandbox.path().with_file_name("bin");
    let on_path = |name: &str| {
        let path = std::env::var_os("PATH").unwrap();
        std::env::split_paths(&path).map(|it| it.join(name)).find(|it| it.is_file())
    };
    let uv = tools_dir().join("uv/bin/uv");
    for name in tools {
        let tool = if *name == "uv" { uv.clone() } else { on_path(name).unwrap_or(name.into()) };
        require(&tool).then_some(())?;
        std::os::unix::fs::symlink(tool, bin.join(name)).unwrap();
    }
    let own = Path::new(env!("CARGO_BIN_EXE_sortie")).parent().unwrap();
    sandbox.env("PATH", format!("{}:{}:/usr/bin:/bin", bin.display(), own.display()));
    std::fs::write(home(&sandbox).join("index.py"), include_str!("index.py")).unwrap();
    sandbox.write("show.py", SHOW);
    Some(sandbox)
}

fn home(sandbox: &Sandbox) -> PathBuf {
    sandbox.path().with_file_name("home")
}

fn bash(sandbox: &Sandbox, script: &str) -> crate::support::Outcome {
    sandbox.bash(&format!("{FUNCTIONS}{script}")).success()
}

/// A recipe whose job `show` has the key `python` and prints the versions of `modules`.
fn recipe(sandbox: &Sandbox, python: &str, modules: &str) {
    let job =
        format!("[job.show]\npython = \"{python}\"\ncommand = \"python show.py {modules}\"\n");
    sandbox.write("sortie.toml", job);
}

/// The environments in the store.
fn environments(sandbox: &Sandbox) -> Vec<PathBuf> {
    let all = walkdir::WalkDir::new(sandbox.sortie_home()).max_depth(3).into_iter().flatten();
    let is_one = |it: &walkdir::DirEntry| {
        it.file_name().to_string_lossy().starts_with("python-environment-")
    };
    all.filter(is_one).map(walkdir::DirEntry::into_path).collect()
}

#[test]
fn each_kind_runs_its_versions_on_slurm_again_after_resume_with_no_index() {
    let lock = "[project]\nname = 'p'\nversion = '1'\nrequires-python = '>=3.9'\ndependencies = ['alpha==3.0']\n\
                [tool.uv]\nno-index = true\nfind-links = ['../home/wheels']\n";
    let conda = "channels: [../home/channel, nodefaults]\ndependencies: [python, alpha=2.0]\n";
    let Some(sandbox) = project(Sandbox::on(Cluster::shared()), &["uv", "micromamba"]) else {
        return;
    };
    sandbox.write("pyproject.toml", lock);
    sandbox.write("environment.yml", conda);
    sandbox.write(
        "show.py",
        format!("{SHOW}sys.exit(not os.path.exists(os.path.expanduser('~/go')))\n"),
    );
    let recipe = "[defaults]\ncommand = 'python show.py alpha WANDB_MODE'\ntime = '5m'\n\
                  [job.venv]\n[job.conda]\npython = 'environment.yml'\n[job.lock]\n";
    sandbox.write("sortie.toml", recipe);
    bash(
        &sandbox,
        "wheel alpha 1.0; wheel alpha 3.0; package python 3.0; package pip 1; package alpha 2.0
         uv lock; uv venv -q ~/venv; uv pip install -q -p ~/venv --no-index -f ~/wheels alpha==1.0
         sortie fetch; rm -r ~/wheels ~/channel
         export WANDB_MODE=offline
         sortie run conda lock --detach; . ~/venv/bin/activate; sortie run venv --detach
         for job in venv conda lock; do ! sortie logs -f $job; done; touch ~/go",
    );
    for (job, version) in [("venv", "1.0"), ("conda", "2.0"), ("lock", "3.0")] {
        sandbox.sortie(["resume", job]).success();
        let output = sandbox.sortie(["path", job]).success().stdout.trim().to_owned() + "/job.out";
        let output = sandbox.read(&output);
        for line in [&*format!("alpha {version}\n"), "WANDB_MODE offline\n"] {
            assert_eq!(output.matches(line).count(), 2, "{output}");
        }
    }
}
