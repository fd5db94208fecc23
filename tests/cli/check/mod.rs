//! `sortie check` on scripts and on a recipe's jobs.

mod agreement;
mod bad_input;
mod errata;
mod forms;
mod jobs;
mod kinds;
mod manual;
mod mistakes;

use serde_json::Value;

use crate::support::Sandbox;

/// Lines 2 and 3 of a script: a whole LUMI-G node with a rank for each GPU.
const LUMI: &str = "\
#SBATCH --account=project_465000001 --partition=standard-g --time=1:00:00
#SBATCH --nodes=1 --ntasks-per-node=8 --gpus-per-node=8
";
const MAP: &str = "map_cpu:49,57,17,25,1,9,33,41";

/// What `check` says of a script.
struct Verdict {
    script: String,
    document: Value,
}

/// Checks `body` under a `#!/bin/bash` line, which counts as line 1.
fn check(sandbox: &Sandbox, site: &str, body: &str) -> Verdict {
    let script = format!("{}{body}", if body.starts_with("#!") { "" } else { "#!/bin/bash\n" });
    sandbox.write("job.sh", &script);
    let outcome = sandbox.sortie(["check", "job.sh", "--json", "--site", site]);
    let verdict = Verdict { script, document: outcome.json() };
    outcome.status(verdict.findings().iter().any(|it| it["severity"] == "error").into());
    verdict
}

impl Verdict {
    fn findings(&self) -> &[Value] {
        self.document["findings"].as_array().unwrap_or_else(|| panic!("{self}"))
    }

    /// The errors and warnings, as in `error far-gpu 7`, where 7 is the line.
    fn problems(&self) -> Vec<String> {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let describe =
            |it: &Value| format!("{} {} {}", text(&it["severity"]), text(&it["rule"]), it["line"]);
        self.findings().iter().filter(|it| it["severity"] != "note").map(describe).collect()
    }

    fn draws(&self, rule: &str) -> bool {
        self.findings().iter().any(|finding| finding["rule"] == rule)
    }

    #[track_caller]
    fn is(&self, problems: &[&str]) {
        assert_eq!(self.problems(), problems, "{self}");
    }
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "\n{}\n{:#}", self.script, self.document)
    }
}
