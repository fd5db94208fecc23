//! Arrays whose tasks each work in a folder of their own: their limits, their numbers and their script.

use std::io::Write;
use std::path::Path;

use super::{Client, Fields, directives};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::shell::{comment, quote};
use crate::shape::Request;

/// The default of `MaxArraySize`.
const USUAL_SIZE: u32 = 1001;
/// `scontrol` reads no longer line from its input.
const LONGEST_LINE: usize = 4000;

/// How large an array a cluster takes.
#[derive(Debug, Clone, Copy)]
pub struct ArrayLimits {
    /// Each task's number must be below this.
    pub numbers: u32,
    pub tasks: usize,
}

impl ArrayLimits {
    fn of(settings: &Fields) -> Self {
        let numbers = settings.read("MaxArraySize").unwrap_or(USUAL_SIZE);
        let mut parameters = settings.get("SchedulerParameters").unwrap_or_default().split(',');
        let tasks = parameters.find_map(|it| it.strip_prefix("max_array_tasks=")?.parse().ok());
        Self { numbers, tasks: numbers.min(tasks.unwrap_or(numbers)).max(1) as usize }
    }
}

/// The folders of an array's tasks: `prefix`, and then a task's number with at least `digits` digits.
///
/// Slurm writes why it ends a task into the file that it has opened itself, so that file must follow
/// from the number.
#[derive(Debug, Clone, PartialEq)]
pub struct TaskFolders {
    pub prefix: String,
    pub digits: usize,
}

impl TaskFolders {
    /// Takes the last digits of the name of `folder` for a task's number. Under a small limit, that would
    /// leave few folders to each array.
    pub fn around(folder: &Path, limits: ArrayLimits) -> Option<(Self, u32)> {
        let most = limits.numbers.checked_ilog10().filter(|digits| *digits >= 3)? as usize;
        let folder = folder.to_str()?;
        let all = folder.len() - folder.trim_end_matches(|c: char| c.is_ascii_digit()).len();
        let (prefix, number) = folder.split_at(folder.len() - all.min(most));
        let digits = if all > most { most } else { 1 };
        Some((Self { prefix: prefix.to_owned(), digits }, number.parse().ok()?))
    }

    pub fn output_option(&self, file: &str) -> String {
        format!("--output={}%{}a/{file}", self.prefix.replace('%', "%%"), self.digits)
    }

    /// The script of an array, whose tasks each become the `script` in their folder.
    pub fn script(&self, title: &str, options: &[String], script: &str) -> String {
        format!(
            r#"#!/bin/bash
{}
{}
# The last task has the array's own number, so Slurm's commands must be told which task is meant.
if [[ $SLURM_JOB_ID == "$SLURM_ARRAY_JOB_ID" ]]; then
    export PATH=$PWD/{COMMANDS}:$PATH SORTIE_TASK=${{SLURM_JOB_ID}}_$SLURM_ARRAY_TASK_ID
fi
printf -v number %0{}d "$SLURM_ARRAY_TASK_ID"
cd -P -- {}"$number" || exit
export SLURM_SUBMIT_DIR=$PWD
exec /bin/bash "$PWD"/{script}
"#,
            comment(title),
            directives(options),
            self.digits,
            quote(&self.prefix),
        )
    }
}

/// Whether a job with `request`, which works in `folder`, behaves alike as a task.
pub fn suits(request: &Request, folder: &Path) -> bool {
    // These name files from the folder of the submission. A backslash turns Slurm's `%a` off, and a
    // colon cannot be in `PATH`.
    ["error", "input", "export-file", "bbf"].iter().all(|name| request.option(name).is_none())
        && folder.to_str().is_some_and(|folder| !folder.contains(['\\', ':']))
}

/// The script that stands in for each of `NARROWED` in an array's last task. That task has the number of
/// the whole array, so a program's `scontrol requeue $SLURM_JOB_ID` would start all its runs again.
pub const NARROWER: &str = r#"#!/bin/bash -p
# Calls Slurm's command of this name, with the task's id in place of the number that it shares with its array.
words=() job=${SORTIE_TASK%_*}
for word; do
    [[ $job && $word =~ ^(|-j|--jobs?=|[Jj][Oo][Bb]([Ii][Dd])?=)$job(|\..+)$ ]] &&
        word=${BASH_REMATCH[1]}$SORTIE_TASK${BASH_REMATCH[3]}
    words+=("$word")
done
PATH=${PATH//"${0%/*}:"/} exec "${0##*/}" "${words[@]}"
"#;
pub const NARROWED: [&str; 4] = ["sacct", "scancel", "scontrol", "squeue"];
/// The folder of these, beside the array's script.
pub const COMMANDS: &str = "bin";

impl Client {
    /// If the cluster does not tell, these are Slurm's defaults.
    pub fn array_limits(&self) -> ArrayLimits {
        let shown = self.ask("scontrol", &["show", "config"]).ok_or_log().unwrap_or_default();
        ArrayLimits::of(&Fields::from_pairs(shown.lines()))
    }

    /// Gives each waiting task, by its id, a dependency in place of that of its array.
    pub fn set_dependencies(&self, tasks: impl Iterator<Item = (String, String)>) -> Result<()> {
        let lines = tasks.map(|(id, it)| format!("update JobId={id} Dependency={it}\n"));
        let text = String::from_iter(lines.filter(|line| line.len() < LONGEST_LINE));
        let (reader, mut writer) = std::io::pipe()?;
        std::thread::Builder::new().spawn(move || writer.write_all(text.as_bytes()).ok_or_log())?;
        let scontrol = self.command("scontrol").args(self.cluster_option());
        scontrol.stdin(reader).read(self.timeout() * 2).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_s_number_is_the_end_of_its_folder_s_name() {
        let limits = |numbers| ArrayLimits { numbers, tasks: 1 };
        for (folder, most, pattern, number) in [
            ("/r/fit-7", 1001, "/r/fit-%1a", 7),
            ("/r/fit-999", 1001, "/r/fit-%1a", 999),
            ("/5%/fit-12007", 1001, "/5%%/fit-12%3a", 7),
            ("/r/fit-12007", 100_001, "/r/fit-%1a", 12007),
        ] {
            let (folders, task) = TaskFolders::around(Path::new(folder), limits(most)).unwrap();
            assert_eq!(folders.output_option("o"), format!("--output={pattern}/o"));
            assert_eq!(task, number);
        }
        for most in [0, 999] {
            assert_eq!(TaskFolders::around(Path::new("/r/fit-7"), limits(most)), None);
        }
    }

    #[test]
    fn the_lower_of_the_two_limits_counts() {
        let of = |shown: &str| ArrayLimits::of(&Fields::from_pairs(shown.lines())).tasks;
        assert_eq!(of("MaxArraySize = 100001\nSchedulerParameters = defer,max_array_tasks=50"), 50);
        assert_eq!(of("MaxArraySize = 0\nSchedulerParameters = (null)"), 1);
        assert_eq!(of(""), 1001);
    }
}
