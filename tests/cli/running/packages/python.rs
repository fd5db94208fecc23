use super::*;
use crate::support::Cluster;

/// A build backend that needs no download. The wheel's one module holds the build's settings.
const BACKEND: &str = r#"
import os, pathlib, zipfile
def build_wheel(folder, config_settings=None, metadata_directory=None):
    name, needs, *later = pathlib.Path("name").read_text().split(":")
    if needs:
        __import__("family." + needs)
    file, info = f"{name}-1-py3-none-any.whl", f"{name}-1.dist-info/"
    with zipfile.ZipFile(pathlib.Path(folder, file), "w") as wheel:
        wheel.writestr(f"family/{name}.py", f"told = {os.environ.get('CMAKE_ARGS')!r}, {config_settings!r}")
        wheel.writestr(info + "METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n" + "".join(f"Requires-Dist: {other}\n" for other in later))
        wheel.writestr(info + "WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(info + "RECORD", "")
    return file
"#;

#[test]
fn a_family_of_wheels_shares_one_environment_that_inherits_the_site_s_modules() {
    let mut sandbox = Sandbox::new();
    sandbox.env("PIP_NO_INDEX", "1").may_change("site");
    for (name, needs) in [("low", ""), ("high", "low")] {
        let system =
            "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']";
        sandbox.write(format!("{name}/pyproject.toml"), system);
        sandbox.write(format!("{name}/backend.py"), BACKEND);
        sandbox.write(format!("{name}/name"), format!("{name}:{needs}"));
    }
    // The site has a module of its own, and an impostor with the name and version of a wheel.
    let site = "/usr/bin/python3 -m venv site; cd site/lib/*/site-packages; touch of_site.py
                mkdir low-1.dist-info; printf 'Name: low\\nVersion: 1\\n' >low-1.dist-info/METADATA";
    sandbox.bash(site).success();
    sandbox
        .stand_in("python3", &format!("exec {}/site/bin/python \"$@\"", sandbox.path().display()));
    sandbox.recipe(
        "[package.low]\npath = 'low'\n\
         [package.high]\npath = 'high'\nneeds = ['low', 'mpi']\noptions = { FAST = true, own-key = 2 }\n\
         [job.a]\nneeds = 'high'\n\
         command = ['python', '-c', 'import of_site, family.low, family.high as h; print(h.told)']",
    );
    let run = sandbox.one("run");
    assert_passed(&run);
    assert_holds(&output_of(&run), &["-DFAST=ON", "-DMPIEXEC_EXECUTABLE=/", "'own-key': '2'"]);
    assert!(!sandbox.call("build").success().stderr.contains("Building"));
}

/// A project that needs `tool` to build and `dep` to run, from an index that goes as its build starts.
fn with_an_index_that_goes(mut sandbox: Sandbox, keys: &str) -> Sandbox {
    let index = sandbox.path().with_file_name("index");
    sandbox.env("PIP_NO_INDEX", "1").env("PIP_FIND_LINKS", &index);
    sandbox.write("backend.py", BACKEND);
    let publish = "mkdir ../index; for name in tool: dep::deeper deeper:; do printf $name >name
                   python3 -Bc 'import backend; backend.build_wheel(\"../index\")'; done";
    sandbox.bash(publish).success();
    sandbox.write("name", "app:tool:dep");
    sandbox.write(
        "pyproject.toml",
        "build-system = { requires = ['tool'], build-backend = 'backend', backend-path = ['.'] }\n\
         project = { name = 'app', dependencies = ['dep'] }",
    );
    sandbox.recipe(&format!(
        "name = 'app'\n[build]\nsystem = 'pip'\nbefore = 'rm -rf {}'\n{keys}\n\
         [job.a]\ncommand = ['python', '-c', 'import family.app, family.deeper']",
        index.display()
    ));
    sandbox
}

#[test]
fn what_fetch_has_downloaded_needs_no_index() {
    let sandbox = with_an_index_that_goes(Sandbox::new(), "");
    let fetch = || sandbox.call("fetch --json").success().json()["wheels"][0]["fetched"].clone();
    assert_eq!(fetch(), true);
    sandbox.call("clean").success();
    assert_passed(&sandbox.one("run"));
    assert_eq!(fetch(), false);
    sandbox.call("fetch --update").success().says("No matching distribution found for tool");
}

#[test]
fn a_build_job_without_internet_has_pip_s_downloads_fetched_first() {
    let sandbox = with_an_index_that_goes(Sandbox::on(Cluster::shared()), "request.cores = 1");
    sandbox.write("own.toml", "extends = 'slurm'\nbuild.compute_nodes_online = false");
    sandbox
        .call("build --site own.toml")
        .success()
        .says("what pip lacks for app")
        .says("build job");
}

#[test]
fn an_old_setuptools_is_given_wheel() {
    let sandbox = Sandbox::new();
    sandbox.write("pyproject.toml", "build-system.requires = ['setuptools']");
    assert_holds(&sandbox.recipe("build.system = 'pip'").rehearsed(""), &["pip_install wheel"]);
}
