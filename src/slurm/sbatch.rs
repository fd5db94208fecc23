//! Calls `sbatch`, and reads what it answered.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use super::Client;
use super::jobs::is_id;
use crate::diagnostic::Result;
use crate::host::Output;

/// The shell around `sbatch` ends the file of its answer with this and the exit status.
const STATUS_LINE: &str = "sbatch ended with status ";
/// After these errors, the controller may have accepted the job although `sbatch` failed.
const DOUBTFUL: &[&str] = &[
    "timed out",
    "Zero Bytes were transmitted",
    "Unexpected message",
    "receive failure",
    "shutdown failure",
    "Connection reset",
    "Transport endpoint is not connected",
    "Insane message length",
    "missing socket",
];
/// With these words, in lower case, a trial of `sbatch` says nothing against the request itself.
pub const PASSING_COMPLAINTS: [&str; 10] = [
    "unable to contact",
    "no answer",
    "cannot start",
    "timed out",
    "nodes are busy",
    "down, drained",
    "temporarily",
    "configuration source",
    "submitjob",
    "connect",
];
/// `sbatch` is killed after this time. Its own retries take two minutes.
const LONGEST_CALL: Duration = Duration::from_secs(280);

/// The variables that bash changes or drops as it starts.
const SET_BY_BASH: [&str; 9] =
    ["BASHOPTS", "IFS", "OLDPWD", "PS1", "PS2", "PS4", "SHELLOPTS", "SHLVL", "_"];

/// What one call of `sbatch` answered.
#[derive(Debug, Clone, PartialEq)]
pub enum SbatchAnswer {
    Accepted {
        id: String,
        cluster: Option<String>,
    },
    Refused(Refusal),
    /// The call has not ended, or failed in a way that leaves open whether the job is queued.
    Unclear,
}

/// The words with which `sbatch` refused a job.
#[derive(Debug, Clone, PartialEq)]
pub struct Refusal(pub String);

impl Refusal {
    /// Whether the user has reached a limit on queued jobs.
    pub fn is_queue_full(&self) -> bool {
        self.0.contains("MaxSubmit") || self.0.contains("GrpSubmit")
    }

    /// Whether Slurm takes no job from anyone just now.
    pub fn is_temporary(&self) -> bool {
        self.0.contains("connect failure") || self.0.contains("Resource temporarily unavailable")
    }
}

impl SbatchAnswer {
    /// Reads the file that `Client::submit` wrote. A site's filters may have added lines of their own.
    pub fn parse(printed: &str) -> Self {
        let whole_lines = printed.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let mut ids = whole_lines.map(|line| {
            let line = line.trim().trim_start_matches("Submitted batch job ");
            line.split_once(';').or(line.split_once(" on cluster ")).unwrap_or((line, ""))
        });
        if let Some((id, cluster)) = ids.rfind(|(id, _)| is_id(id)) {
            let cluster = (!cluster.is_empty()).then(|| cluster.to_owned());
            return Self::Accepted { id: id.to_owned(), cluster };
        }
        let (text, status) = printed.rsplit_once(STATUS_LINE).unwrap_or_default();
        let is_clear = !text.trim().is_empty() && !DOUBTFUL.iter().any(|it| text.contains(it));
        match status.trim().parse() {
            Ok(1..=127u8) if is_clear => Self::Refused(Refusal(text.to_owned())),
            _ => Self::Unclear,
        }
    }

    /// The lines of an answer in which `sbatch` or the site tell the user something.
    pub fn remarks(printed: &str) -> impl Iterator<Item = &str> {
        let is_own = |line: &&str| {
            line.starts_with(STATUS_LINE) || is_id(line.split(';').next().unwrap_or(line))
        };
        printed.lines().map(str::trim).filter(move |line| !line.is_empty() && !is_own(line))
    }
}

impl Client {
    /// Asks whether `sbatch` would accept `script` with `options`, and submits nothing.
    pub fn test_submission<'a>(
        &self,
        options: impl Iterator<Item = &'a str>,
        script: std::fs::File,
    ) -> Result<Output> {
        self.command("sbatch").args(options).arg("--test-only").stdin(script).output(self.timeout())
    }

    /// The words with which `sbatch` would refuse a job with `options`, unless waiting would help.
    pub fn lasting_refusal(&self, options: &[String]) -> Result<Option<Refusal>> {
        let sbatch = self.command("sbatch").args(options).args(["--test-only", "--wrap=true"]);
        let answer = sbatch.output(self.timeout())?;
        let printed = format!("{}{STATUS_LINE}{}", answer.stderr, answer.status);
        let SbatchAnswer::Refused(refusal) = SbatchAnswer::parse(&printed) else { return Ok(None) };
        // The test also fails while the nodes are down, and a job would wait for them.
        let may_pass = refusal.is_queue_full()
            || refusal.is_temporary()
            || refusal.0.contains("not available (down");
        Ok((!may_pass).then_some(refusal))
    }

    /// Calls `sbatch` in `folder` with `options` and then `script`, which is a path and its arguments.
    /// It does not if the file `answer` exists. Returns whether the call ended in time.
    ///
    /// sortie can be killed at any moment, and must still find the job and never submit it twice. So
    /// `sbatch` runs in its own session, and writes straight to `answer`, which only one shell can create.
    pub fn submit(
        &self,
        folder: &Path,
        options: &[String],
        script: &[String],
        answer: &Path,
    ) -> Result<bool> {
        let lines = format!(
            "set -C; exec >\"$1\" 2>&1 || exit; command -p timeout -s KILL {} \"${{@:2}}\"; \
             echo \"{STATUS_LINE}$?\"",
            LONGEST_CALL.as_secs()
        );
        // With `-p` the shell reads no `BASH_ENV`, and `env` undoes what else it changes.
        let (kept, absent): (Vec<&str>, Vec<&str>) =
            SET_BY_BASH.iter().partition(|name| self.variable(name).is_some());
        let kept = kept.iter().filter_map(|name| Some(format!("{name}={}", self.variable(name)?)));
        let shell = self.command("bash").args(["-p", "-c", &lines, "sortie"]).arg(answer);
        let shell =
            shell.arg("/usr/bin/env").args(absent.iter().flat_map(|name| ["-u", name])).args(kept);
        let shell = shell.args(["sbatch", "--parsable"]).args(options).args(self.cluster_option());
        let shell = shell.args(script).stderr(Stdio::null()).dir(folder);
        Ok(shell.in_own_session().status_within(self.timeout() * 2)?.is_some())
    }
}

/// The words of `sbatch`'s command line for `options`. `-p small` is two, and `--comment=a b` one.
pub fn option_words(options: &[String]) -> impl Iterator<Item = &str> {
    options.iter().flat_map(|option| match option.split_once(' ') {
        Some((name, value)) if !name.contains('=') => vec![name, value.trim()],
        _ => vec![option.as_str()],
    })
}

/// The option that sends a job's output to `path`, if Slurm would misread that path.
///
/// Slurm reads `%` and `\` in the whole path, also in the working folder's part. One backslash
/// anywhere switches `%` off.
pub fn escaped_output(path: &Path) -> Option<String> {
    let path = path.to_string_lossy();
    let special = ['\\', '%'].into_iter().find(|special| path.contains(*special))?;
    Some(format!("--output={}", path.replace(special, &format!("{special}{special}"))))
}

/// The `#SBATCH` lines for `options`, whose values hold no line break.
pub fn directives(options: &[String]) -> String {
    let is_special = |c: char| c.is_whitespace() || "\"'\\#".contains(c);
    let mut lines = String::with_capacity(512);
    for option in options {
        let is_plain = matches!(crate::host::shell::quote(option), std::borrow::Cow::Borrowed(_));
        match option.split_once('=').filter(|_| !is_plain) {
            Some((name, value)) if value.contains(is_special) && !name.contains(is_special) => {
                let value = value.replace('\\', r"\\").replace('"', "\\\"");
                lines.extend(["#SBATCH ", name, "=\"", &value, "\"\n"]);
            }
            _ => lines.extend(["#SBATCH ", option, "\n"]),
        }
    }
    lines
}

/// Whether the variable `name` silently beats a script's own options, or describes another job.
pub fn overrides_a_script(name: &str) -> bool {
    const HOW_TO_REACH_SLURM: [&str; 6] = [
        "SLURM_CONF",
        "SLURM_CONF_SERVER",
        "SLURM_CLUSTERS",
        "SLURM_JWT",
        "SLURM_SACK_SOCKET",
        "SLURM_MPI_TYPE",
    ];
    ["SBATCH_", "SRUN_", "SLURM_"].iter().any(|prefix| name.starts_with(prefix))
        && !HOW_TO_REACH_SLURM.contains(&name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_id_among_a_site_s_messages() {
        let on_alpha = SbatchAnswer::Accepted { id: "4711".into(), cluster: Some("alpha".into()) };
        assert_eq!(SbatchAnswer::parse("sbatch: cost 12\n4711;alpha\nINFO: 3 nodes\n"), on_alpha);
        assert_eq!(SbatchAnswer::parse("Submitted batch job 4711 on cluster alpha\n"), on_alpha);
        assert_eq!(SbatchAnswer::parse("sbatch: error: 12\n"), SbatchAnswer::Unclear);
        assert_eq!(SbatchAnswer::parse("47"), SbatchAnswer::Unclear, "the id may be cut short");
    }
}
