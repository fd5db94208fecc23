//! `init` in a project of Python.

use super::*;

const MAIN: &str = "if __name__ == '__main__':\n    print('ran')\n";

/// The lines of the recipe that `init` writes beside `files`, without its comments.
fn proposed(files: &[(&str, &str)]) -> (Sandbox, String) {
    let sandbox = Sandbox::new();
    for (name, text) in files {
        sandbox.write(name, text);
    }
    sandbox.call("init").success();
    let recipe = sandbox.read("sortie.toml");
    let lines = recipe.lines().skip(1).filter(|line| !line.is_empty() && !line.starts_with('#'));
    (sandbox, Vec::from_iter(lines).join("\n"))
}

#[test]
fn a_folder_of_scripts_gets_a_recipe_that_runs_and_hints_that_work() {
    let train =
        "\u{feff}import os, model\r\nprint('loss', model.LOSS, os.path.islink('data/raw'))\r\n";
    let (sandbox, _) = proposed(&[
        ("train.py", train),
        ("model.py", &format!("LOSS = 0.25\n{MAIN}")),
        ("evaluate.py", MAIN),
        ("tests/test_train.py", MAIN),
        ("data/loader.py", ""),
        ("env/pyvenv.cfg", ""),
        ("env/lib/fast.c", ""),
        ("Makefile", "lint:\n\truff check\n"),
    ]);
    sandbox.bash("mkdir data/raw checkpoints; truncate -s 40M data/raw/a checkpoints/b").success();
    sandbox.call("init --force").success().says("a Python project").says("`train.py`");
    let recipe = sandbox.read("sortie.toml");
    assert!(recipe.contains("\ndata = [\"data/raw\"]\n") && !recipe.contains("test_"), "{recipe}");
    sandbox.bash("rm -r checkpoints").success();
    assert_eq!(sandbox.call("run").success().stdout, "loss 0.25 True\n");
    let hints = ["metric", "checkpoint", "[job", "command"];
    sandbox.recipe(&hints.iter().fold(recipe, |text, it| text.replace(&format!("# {it}"), it)));
    assert_eq!(sandbox.one("run train")["metrics"]["loss"], 0.25);
    assert_eq!(sandbox.call("run evaluate").success().stdout, "ran\n");
}

#[test]
fn a_script_finds_the_package_of_its_project() {
    let pyproject = ("pyproject.toml", "[build-system]\nbuild-backend = 'hatchling.build'\n");
    let uses = format!("import net.layers\n{MAIN}");
    for (package, script, command) in [
        ("net", "net/train.py", "python3 -m net.train"),
        ("src/net", "src/net/__main__.py", "python3 -m net"),
        ("src/net", "main.py", "python3 main.py"),
        ("net", "my scripts/fit.py", "python3 'my scripts/fit.py'"),
    ] {
        let [init, layers] = ["__init__", "layers"].map(|name| format!("{package}/{name}.py"));
        let (sandbox, recipe) = proposed(&[pyproject, (&init, ""), (&layers, ""), (script, &uses)]);
        assert!(recipe.ends_with(&format!("command = \"{command}\"")), "{recipe}");
        assert_eq!(sandbox.call("run").success().stdout, "ran\n");
    }
}

#[test]
fn the_environment_s_file_is_named_and_only_what_compiles_is_built() {
    for file in ["requirements.txt", "environment.yml", "uv.lock"] {
        let (sandbox, recipe) = proposed(&[(file, "")]);
        assert_eq!(recipe, format!("[defaults]\npython = \"{file}\"\ntime = \"30m\""));
        sandbox.call("status").success();
    }
    let tools = ("pyproject.toml", "[project]\ndependencies = ['torch']\n[tool.ruff]\n");
    let (_, recipe) = proposed(&[tools, ("requirements.txt", ""), ("uv.lock", ""), ("jit.cu", "")]);
    assert!(recipe.starts_with("[defaults]\npython = \"uv.lock\""), "{recipe}");
    for (file, other, system) in [
        (("pyproject.toml", "[build-system]\nrequires = ['maturin']\n"), "README", "pip"),
        (("setup.py", ""), "net/fast.pyx", "pip"),
        (("Makefile", "all:\n"), "solver.F90", "make"),
    ] {
        let (_, recipe) = proposed(&[file, (other, ""), ("train.py", MAIN)]);
        assert!(recipe.starts_with(&format!("[build]\nsystem = \"{system}\"")), "{recipe}");
    }
}
