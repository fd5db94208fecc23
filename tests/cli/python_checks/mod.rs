//! The Python environment in a run's record and in `resume`, and the checks on it before the queue.

mod builds;
mod mpi4py;
mod resuming;

use serde_json::Value;

use crate::running::{file_of, text};
use crate::support::{Outcome, Sandbox, require, tools_dir};

/// Writes a wheel of one package, whose `WORD` is the third argument.
const MAKE_WHEEL: &str = r#"import base64, hashlib, sys, zipfile
name, version, word = sys.argv[1:]
notes = f"{name}-{version}.dist-info"
files = {
    f"{name}/__init__.py": "from .inner import WORD\n",
    f"{name}/inner.py": f"WORD = {word!r}\n",
    f"{notes}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
    f"{notes}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
}
def row(path, text):
    digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return f"{path},sha256={digest.rstrip('=')},{len(text)}\n"
files[f"{notes}/RECORD"] = "".join(row(*it) for it in files.items()) + f"{notes}/RECORD,,\n"
with zipfile.ZipFile(f"{name}-{version}-py3-none-any.whl", "w") as wheel:
    for path, text in files.items():
        wheel.writestr(path, text)
"#;

/// The environments lie in the home. `put ENV NAME VERSION WORD` installs a package in one.
const FUNCTIONS: &str = r#"
venv() { /usr/bin/python3 -m venv --without-pip ~/"$1"; }
site() { echo ~/"$1"/lib/python3*/site-packages; }
put() {
    (cd ~ && /usr/bin/python3 make_wheel.py "${@:2}")
    "$UV" -q pip install --no-index --no-cache --link-mode=copy --reinstall -p ~/"$1"/bin/python ~/"$2-$3"-*.whl
}
"#;

fn with_uv(mut sandbox: Sandbox) -> Option<Sandbox> {
    let uv = tools_dir().join("uv/bin/uv");
    sandbox.env("UV", &uv).write("../home/make_wheel.py", MAKE_WHEEL);
    require(uv).then_some(sandbox)
}

/// Runs `lines` in a new shell that has the functions.
#[track_caller]
fn shell(sandbox: &Sandbox, lines: &str) -> Outcome {
    sandbox.bash(&format!("{FUNCTIONS}{lines}"))
}

/// The runs of the last command of `lines`, which has `--json`.
#[track_caller]
fn runs_of(sandbox: &Sandbox, lines: &str) -> Vec<Value> {
    let outcome = shell(sandbox, lines);
    assert!(outcome.stdout.contains("\"runs\""), "{lines}\n{}", outcome.stderr);
    outcome.json()["runs"].as_array().unwrap().clone()
}

fn record_of(run: &Value) -> Value {
    serde_json::from_slice(&std::fs::read(file_of(run, "run.json")).unwrap()).unwrap()
}

/// The errors and warnings of the last command of `lines`, which is `sortie check --json`, as in
/// `error wrong-gpu-arch: MESSAGE`.
#[track_caller]
fn problems(sandbox: &Sandbox, lines: &str) -> String {
    let document = shell(sandbox, lines).json();
    let all = document["findings"].as_array().unwrap_or_else(|| panic!("{lines}\n{document:#}"));
    let line = |it: &Value| {
        format!("{} {}: {}\n", text(&it["severity"]), text(&it["rule"]), text(&it["message"]))
    };
    all.iter().filter(|it| it["severity"] != "note").map(line).collect()
}

/// `expected` is the start of the only problem and a piece of its message, or nothing.
#[track_caller]
fn assert_problem(found: &str, expected: &str, case: &str) {
    let (start, piece) = expected.split_once(": ").unwrap_or((expected, ""));
    let fits = found.lines().count() == usize::from(!expected.is_empty())
        && found.starts_with(start)
        && found.contains(piece);
    assert!(fits, "{case}\nexpected: {expected}\nfound: {found}");
}
