use super::*;

/// A build backend that needs no download. The wheel's one module holds the build's settings.
const BACKEND: &str = r#"
import os, pathlib, zipfile
def build_wheel(folder, config_settings=None, metadata_directory=None):
    name, needs = pathlib.Path("name").read_text().split(":")
    if needs:
        __import__("family." + needs)
    file, info = f"{name}-1-py3-none-any.whl", f"{name}-1.dist-info/"
    with zipfile.ZipFile(pathlib.Path(folder, file), "w") as wheel:
        wheel.writestr(f"family/{name}.py", f"told = {os.environ.get('CMAKE_ARGS')!r}, {config_settings!r}")
        wheel.writestr(info + "METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(info + "WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(info + "RECORD", "")
    return file
"#;

#[test]
fn a_family_of_wheels_shares_one_environment_that_inherits_the_site_s_modules() {
    let mut sandbox = Sandbox::new();
    sandbox.env("PIP_NO_INDEX", "1");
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
