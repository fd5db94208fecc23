use super::{bash, environments, project, recipe};
use crate::support::Sandbox;

const PROJECT: &str = r#"
[project]
name = "own"
version = "3.1"
requires-python = ">=3.9"
dependencies = ["alpha==1.0"]
optional-dependencies.more = ["gamma"]
scripts.own-tool = "own:main"

[build-system]
requires = ["uv_build"]
build-backend = "uv_build"

[tool.uv]
no-index = true
find-links = ["../home/wheels"]
"#;

fn package(version: &str) -> String {
    format!(
        "import importlib.metadata as m\nVERSION = '{version}'\n\
         def main(): print('tool', VERSION, m.version('own'), __file__)\n"
    )
}

fn locked() -> Option<Sandbox> {
    let sandbox = project(Sandbox::new(), &["uv"])?;
    sandbox.write("pyproject.toml", PROJECT);
    sandbox.write("src/own/__init__.py", package("first"));
    bash(
        &sandbox,
        "wheel alpha 1.0 beta; wheel beta 1.0; wheel gamma 1.0; uv lock; wheel beta 2.0",
    );
    Some(sandbox)
}

#[test]
fn a_lock_is_honoured_without_a_recipe_and_the_project_is_never_stale() {
    let Some(sandbox) = locked() else { return };
    let run = || sandbox.sortie("run -- python show.py beta gamma own".split(' ')).success();
    sandbox.sortie(["fetch"]).success();
    bash(&sandbox, "rm -r ~/wheels");
    run().says("Python comes from uv.lock").says("beta 1.0\ngamma absent\nown first");
    sandbox.write("src/own/__init__.py", package("second"));
    run().says("own second");
    let tool =
        sandbox.sortie(["run", "--", "uv", "run", "own-tool"]).success().says("tool second 3.1");
    assert!(!tool.stdout.contains(&*sandbox.path().join("src").to_string_lossy()));
    assert_eq!(environments(&sandbox).len(), 1);

    bash(&sandbox, "wheel alpha 1.0 beta; wheel beta 1.0; wheel gamma 1.0");
    sandbox
        .sortie("run -- env A=1 uv run -q --all-extras show.py gamma".split(' '))
        .success()
        .says("gamma 1.0");
    sandbox.sortie("run -- uv run --with six show.py".split(' ')).status(2).says("`uv run --with`");
    sandbox.write("inline.py", "# /// script\n# dependencies = []\n# ///\n");
    sandbox
        .sortie("run -- uv run inline.py".split(' '))
        .status(2)
        .says("lists its own dependencies");
    sandbox.stand_in("tool", "#!/usr/bin/python3\n");
    sandbox.sortie(["run", "--", "tool"]).status(2).says("has no `tool`");

    // An active environment comes before the lock, but not for `uv run`.
    let active = "uv venv -q ~/venv; . ~/venv/bin/activate; sortie run --";
    bash(&sandbox, &format!("{active} python show.py beta; sortie run -- uv run show.py alpha"))
        .says("beta absent")
        .says("alpha 1.0");
}

#[test]
fn a_lock_above_the_recipe_with_an_extra() {
    let Some(sandbox) = locked() else { return };
    bash(&sandbox, "git init -q; mkdir jobs; mv show.py jobs");
    let jobs = "[defaults]\ncommand = 'python show.py beta gamma own'\n\
                [job.plain]\n[job.more]\npython = '../uv.lock[more]'\n[job.bare]\npython = 'none'\n\
                command = 'python3 show.py beta'\n";
    sandbox.write("jobs/sortie.toml", jobs);
    let run = |job| sandbox.sortie(["-C", "jobs", "run", job]).success();
    run("plain").says("comes from ../uv.lock").says("beta 1.0\ngamma absent\nown first");
    run("more").says("gamma 1.0");
    run("bare").says("beta absent");
}

#[test]
fn a_lock_that_is_out_of_date_is_refused() {
    let Some(sandbox) = locked() else { return };
    recipe(&sandbox, "uv.lock", "alpha");
    for dependencies in ["\"alpha==1.0\", \"delta\"", "\"alpha>=1\""] {
        sandbox.write("pyproject.toml", PROJECT.replace("\"alpha==1.0\"", dependencies));
        sandbox.sortie(["run"]).status(2).says("is out of date").says("run `uv lock`");
    }
    assert!(environments(&sandbox).is_empty());
    bash(&sandbox, "uv lock; rm ../bin/uv");
    sandbox.sortie(["run"]).status(2).says("needs uv on the PATH");
}

#[test]
fn an_editable_line_follows_edits_and_another_folder_is_rebuilt_for_them() {
    let Some(sandbox) = locked() else { return };
    let other = "[project]\nname = 'other'\nversion = '1'\n[build-system]\nrequires = ['uv_build']\nbuild-backend = 'uv_build'\n";
    sandbox.write("vendor/a b/pyproject.toml", other);
    sandbox.write("vendor/a b/src/other/__init__.py", "VERSION = 1\n");
    sandbox.write("requirements.txt", "-e .[more]\nother @ file:vendor/a%20b\n");
    recipe(&sandbox, "requirements.txt", "gamma own other");
    sandbox.sortie(["run"]).success().says("gamma 1.0\nown first\nother 1");
    sandbox.write("src/own/__init__.py", package("second"));
    sandbox.sortie(["run"]).success().says("own second");
    assert_eq!(environments(&sandbox).len(), 1);
    sandbox.write("vendor/a b/src/other/__init__.py", "VERSION = 2\n");
    sandbox.sortie(["run"]).success().says("other 2");
}
