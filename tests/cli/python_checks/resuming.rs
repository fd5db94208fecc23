use super::*;
use crate::running::{assert_passed, assert_state, output_of};
use crate::support::Cluster;

/// It fails until the home has the file `go`.
const TRAIN: &str = r#"import os, sys, model
names = "WANDB_MODE NCCL_DEBUG HF_TOKEN".split()
print("with", model.WORD, *(os.environ.get(name, "-") for name in names))
sys.exit(not os.path.exists(os.path.expanduser("~/go")))
"#;

fn last_line(run: &Value) -> String {
    output_of(run).lines().rfind(|line| line.starts_with("with")).unwrap_or_default().to_owned()
}

fn with_two_environments(sandbox: Sandbox) -> Option<Sandbox> {
    let sandbox = with_uv(sandbox)?;
    sandbox.write("train.py", TRAIN);
    shell(&sandbox, "venv a; put a model 1.0 first; venv b; put b model 2.0 second").success();
    Some(sandbox)
}

fn each_run_gets_its_own_python_and_settings_back(sandbox: Sandbox) {
    let Some(sandbox) = with_two_environments(sandbox) else { return };
    let run = "sortie run --json --time 5m -- python train.py";
    let secrets =
        "HF_TOKEN=hunter2a WANDB_API_KEY=hunter2b TORCH_HOME=https://me:hunter2c@a.example";
    let first =
        &runs_of(&sandbox, &format!(". ~/a/bin/activate; {secrets} WANDB_MODE=offline {run}"))[0];
    let second = &runs_of(&sandbox, &format!(". ~/b/bin/activate; NCCL_DEBUG=WARN {run}"))[0];
    assert_eq!(last_line(first), "with first offline - hunter2a");
    let python = &record_of(first)["python"];
    let version = shell(&sandbox, "~/a/bin/python -V").stdout;
    assert_eq!(format!("Python {}\n", text(&python["version"])), version);
    assert!(text(&python["interpreter"]).ends_with("/a/bin/python"), "{python:#}");
    assert_eq!((&python["kind"], &python["packages"]["model"]), (&"venv".into(), &"1.0".into()));
    assert!(!record_of(first).to_string().contains("hunter2"));
    let ids = format!("{} {}", text(&first["id"]), text(&second["id"]));
    let status = sandbox.call(&format!("status {}", text(&first["id"]))).stdout;
    assert!(status.contains(&format!("venv {}, 1 package", text(&python["prefix"]))), "{status}");

    // From a bare shell, and then from one of the two environments with other settings.
    let bare = runs_of(&sandbox, &format!("sortie resume --json {ids}"));
    assert_eq!(output_of(&bare[0]).matches("with first offline - ").count(), 2);
    let other =
        "touch ~/go; . ~/b/bin/activate; export WANDB_MODE=online NCCL_DEBUG=INFO HF_TOKEN=new";
    let resumed = runs_of(&sandbox, &format!("{other}; sortie resume --json {ids}"));
    resumed.iter().for_each(assert_passed);
    let lines = Vec::from_iter(resumed.iter().map(last_line));
    assert_eq!(lines, ["with first offline - new", "with second - WARN new"]);
    let compared = sandbox.call(&format!("compare {ids}")).stdout;
    let row = compared.lines().find(|line| line.starts_with("Python package model"));
    assert!(row.is_some_and(|row| row.ends_with("1.0")), "{compared}");
}

#[test]
fn a_local_run_gets_its_own_python_and_settings_back() {
    each_run_gets_its_own_python_and_settings_back(Sandbox::new());
}

#[test]
fn a_batch_job_gets_its_own_python_and_settings_back() {
    each_run_gets_its_own_python_and_settings_back(Sandbox::on(Cluster::shared()));
}

#[test]
fn resume_refuses_each_change_and_nothing_else() {
    let Some(sandbox) = with_uv(Sandbox::new()) else { return };
    sandbox.write("train.py", format!("import loose, mine\n{TRAIN}"));
    let prepare = "venv a; put a model 1.0 first; put a unused 1.0 x; echo 'A = 1' >$(site a)/loose.py
        mkdir ~/lib; echo 'import helper' >~/lib/mine.py; touch ~/lib/{helper,plot}.py; cp -a ~/a ~/lib ..
        . ~/a/bin/activate; PYTHONPATH=~/lib sortie run --json -- python train.py";
    assert_eq!(last_line(&runs_of(&sandbox, prepare)[0]), "with first - - -");
    for (change, said) in [
        ("put a model 1.1 first", "model 1.0 is now 1.1"),
        ("put a extra 3.0 x", "extra 3.0 was added"),
        ("$UV -q pip uninstall -p ~/a/bin/python unused", "unused 1.0 was removed"),
        ("put a unused 1.0 y", "unused 1.0 has other contents"),
        ("sed -i s/first/fresh/ $(site a)/model/inner.py", "model 1.0 has other contents"),
        ("rm $(site a)/model/inner.py", "model 1.0 has other contents"),
        ("echo 'A = 2' >$(site a)/loose.py", "loose.py has other contents"),
        ("echo 'B = 2' >~/lib/helper.py", "helper.py has other contents"),
        ("rm -r ~/a", "/a is gone"),
    ] {
        shell(&sandbox, change).success();
        sandbox.call("resume").status(2).says(said);
        shell(&sandbox, "rm -rf ~/a ~/lib; cp -a ../a ../lib ~").success();
    }
    let harmless = "put a model 1.0 first; touch $(site a)/{loose.py,model/*.py} ~/lib/mine.py ~/go
        ~/a/bin/python -m compileall -qf $(site a); echo edited >~/lib/plot.py; mkdir ~/lib/results";
    assert_passed(&runs_of(&sandbox, &format!("{harmless}; sortie resume --json"))[0]);
}

#[test]
fn a_queued_job_fails_on_a_change_and_only_names_an_addition() {
    let Some(sandbox) = with_two_environments(Sandbox::on(Cluster::shared())) else { return };
    let submit = |name| {
        let run = "sortie run --json --detach --time 5m --sbatch=--hold -- python train.py";
        runs_of(&sandbox, &format!(". ~/{name}/bin/activate; {run}")).remove(0)
    };
    let held = ["a", "b"].map(submit);
    let jobs = held.each_ref().map(|run| text(&run["scheduler_id"])).join(",");
    let changes = "touch ~/go; put a model 1.1 newer; put b extra 1.0 x";
    shell(&sandbox, &format!("{changes}; scontrol release {jobs}")).success();
    let [changed, added] = held.map(|run| sandbox.ended(text(&run["id"])).remove(0));
    assert_state(&changed, "failed", "model 1.0 is now 1.1");
    assert_eq!(last_line(&changed), "");
    assert_passed(&added);
    assert!(output_of(&added).contains("extra 1.0 was added"), "{}", output_of(&added));
}

#[test]
fn a_person_s_script_is_resumed_in_the_environment_that_it_inherited() {
    let Some(sandbox) = with_two_environments(Sandbox::on(Cluster::shared())) else { return };
    sandbox.write(
        "job.sh",
        "#!/bin/bash\n#SBATCH --time=5 --output=/dev/null\npython train.py >>~/said\n",
    );
    let first =
        runs_of(&sandbox, ". ~/a/bin/activate; WANDB_MODE=offline sortie run --json job.sh");
    assert_eq!(record_of(&first[0])["python"]["packages"]["model"], "1.0");
    shell(&sandbox, "put a model 1.0 fresh; sortie resume").status(2).says("model 1.0 has other");
    let again = "put a model 1.0 first; touch ~/go; . ~/b/bin/activate; sortie resume --json";
    assert_passed(&runs_of(&sandbox, again)[0]);
    assert_eq!(sandbox.read("../home/said"), "with first offline - -\n".repeat(2));
}

#[test]
fn the_module_under_an_environment_does_not_hide_it_after_resume() {
    let Some(mut sandbox) = with_two_environments(Sandbox::new()) else { return };
    let lmod = "/usr/share/lmod/lmod/libexec/lmod";
    if !require(lmod) {
        return;
    }
    sandbox.write("../modules/python/3", "#%Module\nprepend-path PATH $env(HOME)/b/bin\n");
    let modules = sandbox.path().with_file_name("modules");
    sandbox.env("LMOD_CMD", lmod).env("MODULEPATH", modules);
    let enter = r#"eval "$($LMOD_CMD bash load python)"; . ~/a/bin/activate"#;
    runs_of(&sandbox, &format!("{enter}; sortie run --json -- python train.py"));
    let resumed = &runs_of(&sandbox, "touch ~/go; sortie resume --json")[0];
    assert_passed(resumed);
    assert_eq!(last_line(resumed), "with first - - -");
}

#[test]
fn each_way_to_name_a_python_is_recorded() {
    let Some(sandbox) = with_two_environments(Sandbox::new()) else { return };
    let conda = tools_dir().join("torch");
    if !require(&conda) {
        return;
    }
    let home = sandbox.path().with_file_name("home");
    sandbox.write("idle.py", "");
    sandbox.script("direct.py", &format!("#!{}/b/bin/python\n", home.display()));
    sandbox.write("../home/.pyenv/version", "3.99\n");
    sandbox.script(
        "../home/.pyenv/shims/python",
        r#"exec ~/.pyenv/versions/"$PYENV_VERSION".10/bin/python "$@""#,
    );
    let prepare = r#"mkdir ~/.pyenv/versions; ln -s ~/a ~/.pyenv/versions/3.99.9; ln -s ~/b ~/.pyenv/versions/3.99.10
        user=$(/usr/bin/python3 -m site --user-site); mkdir -p "$user"; cp -r $(site a)/model* "$user"/"#;
    shell(&sandbox, prepare).success();
    sandbox.recipe("[job.entered]\nbefore = '. ~/b/bin/activate'\ncommand = 'python idle.py'");
    let in_conda = format!("PATH={}/bin:$PATH PYTHONNOUSERSITE=1", conda.display());
    for (variables, words, kind, package, version) in [
        ("", "-- ~/a/bin/python idle.py", "venv", "model", "1.0"),
        ("", "-- ./direct.py", "venv", "model", "2.0"),
        ("", "entered", "venv", "model", "2.0"),
        ("", "-- /usr/bin/python3 idle.py", "system", "model", "1.0"),
        ("PYTHONPATH=$(site b)", "-- ~/a/bin/python idle.py", "venv", "model", "2.0"),
        ("PATH=~/.pyenv/shims:$PATH", "-- python idle.py", "venv", "model", "2.0"),
        (&in_conda, "-- python idle.py", "conda", "libtorch", "2."),
    ] {
        let run = &runs_of(&sandbox, &format!("{variables} sortie run --json {words}"))[0];
        assert_passed(run);
        let python = &record_of(run)["python"];
        let found = python["packages"][package].as_str().unwrap_or_default();
        assert!(python["kind"] == kind && found.starts_with(version), "{words}: {python:#}");
    }
}
