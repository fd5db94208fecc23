use super::*;
use crate::support::{require, tools_dir};

/// A sandbox under each of the two real module systems, with the same module files.
fn sandboxes() -> Vec<Sandbox> {
    let modules = tools_dir().join("environment-modules/usr/lib/x86_64-linux-gnu/modulecmd.tcl");
    let systems =
        [("LMOD_CMD", "/usr/share/lmod/lmod/libexec/lmod".into()), ("MODULES_CMD", modules)];
    let sandbox = |(variable, program): (&str, PathBuf)| {
        let mut sandbox = Sandbox::new();
        for name in ["gcc/12.1", "gcc/13.2", "rocm/6.3", "devel/cmake/3", "devel/cuda/12"] {
            sandbox.write(
                format!("../modules/{name}"),
                format!("#%Module\nappend-path SEEN {name}\n"),
            );
        }
        sandbox.write("../modules/rocm/.modulerc", "#%Module\nmodule-alias rocm/6.0 rocm/6.3\n");
        let aliases = "#%Module\nmodule-alias hip rocm/6.3\nmodule-version gcc/12.1 stable\n";
        sandbox.write("../modules/.modulerc", aliases);
        for name in ["target/cpu", "target/gpu"] {
            let text = format!("#%Module\nconflict target\nappend-path SEEN {name}\n");
            sandbox.write(format!("../modules/{name}"), text);
        }
        let folder = sandbox.path().with_file_name("modules");
        sandbox.env(variable, program).env("MODULEPATH", folder);
        sandbox
    };
    systems.into_iter().filter(|(_, program)| require(program)).map(sandbox).collect()
}

fn with_modules(modules: &str) -> String {
    format!(
        "[toolchain.default]\nmodules = {modules}\n[build]\nscript = 'echo $SEEN >{{prefix}}/seen'\n[job.a]\ncommand = 'echo $SEEN'\nbefore = 'cat {{prefix}}/seen'"
    )
}

#[test]
fn a_job_runs_under_the_versions_of_its_build() {
    for sandbox in sandboxes() {
        let run = sandbox.recipe(&with_modules("['gcc', 'rocm/6.3']")).one("run");
        assert_eq!(output_of(&run), "gcc/13.2:rocm/6.3\n".repeat(2));
        let shell = sandbox.bash("eval \"$(sortie env)\"; echo $SEEN").success();
        assert_eq!(shell.stdout, "gcc/13.2:rocm/6.3\n");

        sandbox.write("../modules/gcc/14.1", "#%Module\nappend-path SEEN gcc/14.1\n");
        let again = format!("bash {}", file_of(&run, "job.sh").display());
        assert!(sandbox.bash(&again).success().stdout.ends_with("gcc/13.2:rocm/6.3\n"));
        sandbox.call("build").success().says("modules changed");
        std::fs::remove_file(sandbox.path().with_file_name("modules/gcc/13.2")).unwrap();
        assert!(!sandbox.bash(&again).status(1).stdout.contains("rocm"));
    }
}

#[test]
fn what_was_really_loaded_is_confirmed() {
    for sandbox in sandboxes() {
        for (modules, words) in [
            ("['rocm/6.0']", "`rocm/6.0` was asked for, but `rocm/6.3` was loaded"),
            ("['gcc/11']", "`gcc/12.1`, `gcc/13.2`"),
            ("['gcc', 'rcom']", "did you mean `rocm`?"),
        ] {
            sandbox
                .recipe(&with_modules(modules))
                .call("run")
                .status(2)
                .says("sortie.toml:2")
                .says(words);
        }
        assert!(sandbox.runs("status").is_empty());
    }
}

#[test]
fn aliases_and_modules_of_one_folder_are_all_loaded() {
    for sandbox in sandboxes() {
        let modules = "['target/cpu', 'gcc/stable', 'hip', 'target/gpu']";
        let run = sandbox.recipe(&with_modules(modules)).one("run");
        assert_eq!(output_of(&run), "target/gpu:gcc/12.1:rocm/6.3\n".repeat(2));
        let run = sandbox.recipe(&with_modules("['devel/cmake', 'devel/cuda']")).one("run");
        assert_eq!(output_of(&run), "devel/cmake/3:devel/cuda/12\n".repeat(2));
        let misspelt = with_modules("['devel/cmak', 'devel/cuda']");
        sandbox.recipe(&misspelt).call("run").status(2).says("`devel/cmak`");
    }
}

#[test]
fn a_script_written_away_from_the_cluster_takes_the_start_of_a_version() {
    for sandbox in sandboxes() {
        sandbox.write(
            "far.toml",
            "extends = 'lumi'\ntoolchain.hip.modules = ['gcc/12', 'rocm/default']",
        );
        sandbox.stand_in("srun", "echo \"$SEEN $SLURM_EXPORT_ENV\"");
        sandbox.recipe("job.a.command = 'true'");
        let script = "sortie script --site far.toml >far.sh; SLURM_EXPORT_ENV=NONE bash far.sh";
        assert_eq!(sandbox.bash(script).success().stdout, "gcc/12.1:rocm/6.3 ALL\n");
    }
}

#[test]
fn the_flag_replaces_a_version_that_the_shell_has_loaded() {
    for sandbox in sandboxes() {
        for version in ["1.0", "2.0"] {
            let text = format!("#%Module\nconflict foo\nsetenv FOO {version}\n");
            sandbox.write(format!("../modules/foo/{version}"), text);
        }
        let load = r#"eval "$("${LMOD_CMD:-$MODULES_CMD}" bash load foo/1.0)""#;
        let run = sandbox.bash(&format!("{load}; sortie run --module foo/2.0 -- printenv FOO"));
        assert_eq!(run.success().stdout, "2.0\n");
    }
}
