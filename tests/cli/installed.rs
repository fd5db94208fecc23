//! sortie as a centre installs it: in a prefix, behind a module, with the centre's own profile.

use std::path::PathBuf;

use crate::running::{assert_passed, output_of};
use crate::support::{Cluster, Sandbox, repository, require, tools_dir};

const CAMPUS: &str = "[detect]\ncluster_names = ['testbed']\n[build]\nin_job = true\n\
    [binding]\nnic_policy = { variable = 'NIC', near_cores = 'NUMA' }\n\
    [toolchain.cpu]\nbackend = 'cpu'\nenv.FROM = 'centre'\n";

/// Returns the prefix, whose module is `sortie/VERSION`.
fn install(sandbox: &Sandbox, version: &str) -> PathBuf {
    let prefix = sandbox.path().with_file_name(format!("sortie-{version}"));
    let files = [
        (env!("CARGO_BIN_EXE_sortie").into(), "bin/sortie".to_owned()),
        (repository().join("packaging/modulefile"), format!("share/modulefiles/sortie/{version}")),
    ];
    for (from, to) in files {
        sandbox.run("install", ["-D".into(), from, prefix.join(to)]).success();
    }
    prefix
}

#[test]
fn the_centres_profile_is_found_beside_the_program_or_by_a_variable() {
    let mut sandbox = Sandbox::new();
    let program = install(&sandbox, "1").join("bin/sortie");
    for (name, folder) in [("one", "share/sortie/sites"), ("two", "bin/sortie-sites")] {
        sandbox.write(format!("../sortie-1/{folder}/{name}.toml"), "description = 'ours'");
        sandbox.run(&program, ["site", "show", name]).success().says("ours");
    }
    sandbox.env("SORTIE_SITES", sandbox.write("../three.toml", "description = 'ours'"));
    sandbox.call("site show three").success().says("ours");
    sandbox.env("SORTIE_SITES", "/nowhere/lumi.toml");
    sandbox.call("site show lumi").status(2).says("/nowhere/lumi.toml");
}

#[test]
fn the_copy_in_a_job_sees_every_layer_of_the_profile() {
    let sandbox = Sandbox::on(Cluster::shared());
    let program = install(&sandbox, "1").join("bin/sortie");
    sandbox.write("../sortie-1/share/sortie/sites/campus.toml", CAMPUS);
    sandbox.write("sites/mine.toml", "extends = 'campus'\ntoolchain.cpu.env.ALSO = 'mine'");
    sandbox.recipe(
        "[build]\nscript = 'echo $FROM $ALSO ${SLURM_JOB_ID:+in a job} >{prefix}/seen'\n\
         [job.a]\ncommand = 'cat {prefix}/seen'\ntoolchain = 'cpu'",
    );
    let runs = sandbox.run(program, ["run", "--site", "mine", "--json"]).success().json();
    assert_eq!(output_of(&runs["runs"][0]), "centre mine in a job\n");
}

#[test]
fn the_module_survives_a_purge_and_its_upgrade_rebuilds_nothing() {
    let modules = tools_dir().join("environment-modules/usr/lib/x86_64-linux-gnu/modulecmd.tcl");
    let systems =
        [("LMOD_CMD", "/usr/share/lmod/lmod/libexec/lmod".into()), ("MODULES_CMD", modules)];
    for (variable, system) in systems.into_iter().filter(|(_, system)| require(system)) {
        let mut sandbox = Sandbox::new();
        let [old, new] = ["1", "2"].map(|version| install(&sandbox, version));
        sandbox.env(variable, &system).env("PATH", "/usr/bin:/bin");
        sandbox.env("MODULEPATH", sandbox.path().with_file_name("modules"));
        sandbox.write("../purging.toml", "scheduler = 'local'\nmodule_reset = 'purge'");
        sandbox.recipe("[build]\nscript = 'touch {prefix}/made'");
        let shell = sandbox.bash(&format!(
            "module() {{ eval \"$(${variable} bash \"$@\")\"; }}
             mkdir -p ../modules/sortie; ln -s {}/share/modulefiles/sortie/1 ../modules/sortie
             module load sortie/1; command -v sortie; sortie build >&2
             [[ ${{MANPATH:-}} != *sortie-1* ]]; module unload sortie; export MANPATH=/usr/share/man
             module load sortie/1; [[ $MANPATH == *sortie-1/share/man:* ]]
             module unload sortie; module use {}/share/modulefiles; module load sortie/2
             sortie build --json | jq '.packages[0].built'
             eval \"$(sortie env --site ../purging.toml)\"; echo ${{LOADEDMODULES:-purged}}
             command -v sortie",
            old.display(),
            new.display()
        ));
        assert_eq!(
            shell.success().stdout,
            format!("{}/bin/sortie\nfalse\npurged\n{}/bin/sortie\n", old.display(), new.display())
        );
    }
}

#[test]
fn started_through_the_loader_it_freezes_itself_and_not_the_loader() {
    for sandbox in [Sandbox::new(), Sandbox::on(Cluster::shared())] {
        let shell = sandbox.bash(
            "program=$(command -v sortie)
             $(patchelf --print-interpreter $program) $program run --json -- echo hello",
        );
        let run = &shell.success().json()["runs"][0];
        assert_passed(run);
        assert_eq!(output_of(run), "hello\n");
    }
}

#[test]
fn each_command_has_a_man_page() {
    let sandbox = Sandbox::new();
    sandbox.may_change("pages").call("man pages").success();
    assert!(sandbox.read("pages/sortie.1").contains("sortie\\-check(1)"));
    assert!(sandbox.read("pages/sortie-run.1").contains("dry\\-run"));
    assert!(sandbox.read("pages/sortie-site-learn.1").contains(".SH OPTIONS"));
    assert!(!sandbox.path().join("pages/sortie-supervise.1").exists());
}
