//! `job.sh`.
//!
//! The work runs in a background shell, so that the script can note a signal at once and still
//! wait for the program to stop. `record::verdict` reads the notes.

use std::path::{Path, PathBuf};

use super::{Inputs, Profiling, Setup, names};
use crate::host::Word;
use crate::host::shell::{comment, quote, quote_path};
use crate::recipe::Warning;
use crate::slurm::directive;

/// A launch on thousands of nodes takes well under this.
const PROBE_SECONDS: u32 = 180;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Host {
    Local,
    Batch,
    /// A Slurm job that the user already holds.
    Allocation,
}

pub struct Script<'a> {
    pub title: String,
    pub host: Host,
    /// For `sbatch`, each one unquoted word.
    pub options: Vec<String>,
    pub dir: &'a Path,
    pub setup: &'a Setup,
    /// A file, and what it must hold for the build folder to be the one that was submitted.
    pub build_stamp: Option<&'a (PathBuf, String)>,
    pub inputs: Inputs<'a>,
    /// Something beside the script names `dir`, so a copy of that folder cannot run by itself.
    pub is_tied_to_dir: bool,
    pub before: Option<String>,
    pub launcher: &'a [Word],
    /// Started like the command, before it, to report the placement.
    pub probe: Option<&'a [Word]>,
    /// What starts a container around the command and its profiler.
    pub container: Vec<Word>,
    /// The image, and its size and time when the job was submitted.
    pub image_stamp: Option<&'a (PathBuf, String)>,
    pub command: &'a [Word],
    pub after: Option<String>,
    pub profiling: Option<&'a Profiling>,
    pub supervision: Supervision<'a>,
}

/// What a job in a chain, or one that continues from a checkpoint, adds.
#[derive(Default)]
pub struct Supervision<'a> {
    /// The copy of sortie to ask before the work, and after it.
    pub at_start: Option<&'a Path>,
    pub at_end: Option<&'a Path>,
    /// The copy of sortie that checks what the job has no copy of: before the work, and after it.
    pub check_at_start: Option<&'a Path>,
    pub check_at_end: Option<&'a Path>,
    pub warning: Option<Warning>,
    /// A pattern, and the command once it matches.
    pub restart: Option<(&'a str, &'a [Word])>,
}

/// The script of a job in which the runs that `leader` lists take turns.
pub fn pack_script(title: &str, options: &[String], leader: &Path, sortie: &Path) -> String {
    let directives: String = options.iter().map(|option| directive(option) + "\n").collect();
    format!(
        "#!/bin/bash\n{}\n{directives}\nsortie_dir={}\n{}cd \"$sortie_dir\" || exit\n\n\
         # Runs {} in each folder of the list, within that run's own time limit.\n\
         exec {} supervise queue <{}\n",
        comment(title),
        quote_path(leader),
        guard_against_copies(false),
        names::SCRIPT,
        quote_path(sortie),
        names::PACK_LIST,
    )
}

/// Lines that keep the script in a copy of a run's folder from writing in the original.
fn guard_against_copies(can_move: bool) -> String {
    let (record, refusal) =
        (names::RECORD, r#"{ echo "sortie: start this script in $sortie_dir" >&2; exit 1; }"#);
    let in_copy = match can_move {
        true => format!(
            r#"[[ -e $sortie_here/{record} ]] || {refusal}
    sortie_dir=$(command -p realpath -- "$sortie_here")"#
        ),
        false => refusal.into(),
    };
    format!(
        r#"# A copy of this folder must not write in the original. Under Slurm, $0 lies elsewhere.
sortie_here=$(command -p dirname -- "$0")
[[ -e $sortie_here/{record} ]] || sortie_here=$PWD
if [[ ! $sortie_here -ef $sortie_dir ]]; then
    {in_copy}
fi
"#
    )
}

impl Script<'_> {
    pub fn render(&self) -> String {
        let work = self.work();
        self.header(&work) + &self.opening(&work) + &work + &self.closing()
    }

    /// The same work as a person would write it, with no notes for sortie. `inputs` and `binding`
    /// are bash.
    pub fn standalone(&self, inputs: &str, binding: &str) -> String {
        let before =
            self.before.as_ref().map(|bash| format!("here=$PWD\n{bash}set -e\ncd \"$here\"\n"));
        let work = [
            section("The environment.", &self.setup.for_script()),
            section("The inputs.", inputs),
            section("The placement.", binding),
            section("Before the command.", &before.unwrap_or_default()),
            section("The command.", &self.command_lines()),
            section("After the command.", self.after.as_deref().unwrap_or_default()),
        ]
        .concat();
        self.header(&work) + "\nset -e\n" + &work
    }

    /// The first lines, up to the end of the directives.
    fn header(&self, work: &str) -> String {
        let mut script = format!("#!/bin/bash\n{}\n", comment(&self.title));
        if self.host == Host::Batch {
            script.extend(self.options.iter().map(|option| directive(option) + "\n"));
        }
        if work.lines().any(|line| {
            line.split('\'').skip(1).step_by(2).any(|quoted| quoted.contains(['$', '`']))
        }) {
            script +=
                "# shellcheck disable=SC2016 # single quotes keep a $ from this shell on purpose\n";
        }
        script
    }

    fn opening(&self, work: &str) -> String {
        // The folder's own name is short enough to stand anywhere, so the one above it counts too.
        let name: PathBuf =
            self.dir.iter().skip(self.dir.iter().count().saturating_sub(2)).collect();
        let guard =
            guard_against_copies(!self.is_tied_to_dir && !work.contains(&*name.to_string_lossy()));
        let attempt = match self.host {
            Host::Local => "$$ 0",
            Host::Batch | Host::Allocation => "$SLURM_JOB_ID ${SLURM_RESTART_COUNT:-0}",
        };
        let own_output = match self.dir.to_string_lossy().contains('\\') {
            true => format!(
                "# Slurm 26 drops each backslash from the path of the output.\n[[ -e {0} ]] || exec >>{0} 2>&1\n",
                names::OUTPUT
            ),
            false => String::new(),
        };
        format!(
            r#"
sortie_dir={dir}
{guard}cd "$sortie_dir" || exit
{own_output}
# Status 0 does not prove that a job ran undisturbed, so it notes what happens for sortie to judge.
sortie_note() {{
    local written
    written=$(command -p stat -c %s "$sortie_dir/{output}" 2>/dev/null) || written=0
    printf '%(%s)T %s\n' -1 "{attempt} $written $*" >>"$sortie_dir/{events}"
}}
trap 'sortie_note signalled' TERM
{warning}sortie_note started "$HOSTNAME"

(
set -e
trap 'exit 143' TERM
"#,
            dir = quote_path(self.dir),
            warning = self.warning_trap(),
            output = names::OUTPUT,
            events = names::EVENTS,
        )
    }

    /// The script takes the signal and passes it on, so that it knows why the program stops.
    fn warning_trap(&self) -> String {
        let Some(warning) = self.supervision.warning else { return String::new() };
        let is_srun =
            self.launcher.first().is_some_and(|program| program.to_string().ends_with("srun"));
        let pass_on = match (is_srun, self.host) {
            (true, Host::Batch) => format!("scancel --signal={} \"$SLURM_JOB_ID\"", warning.signal),
            _ => format!("pkill -{} -P \"$!\"", warning.signal),
        };
        format!(
            "# Before the time limit: tell the program, and start nothing after it.\n\
             trap 'sortie_note warned; warned=yes; {pass_on}; kill \"$!\"' {}\n",
            warning.signal_for_script()
        )
    }

    fn work(&self) -> String {
        let begin = |sortie| format!("{} supervise begin \"$sortie_dir\"\n", quote_path(sortie));
        let mut work = section(
            "Stop here if a run that this one depends on has not passed, or its attempts are spent.",
            &self.supervision.at_start.map(begin).unwrap_or_default(),
        );
        let mut inputs = self.inputs.lines();
        if !self.inputs.copies.is_empty() {
            inputs += "sortie_note stage environment\n";
        }
        work += &section("The run's own copies of its inputs.", &inputs);
        work += &section("The environment of the build.", &self.setup.for_script());
        let check = |sortie: Option<&Path>, option: &str| {
            let line = |sortie| {
                format!(
                    "sortie_note stage check\n{} supervise verify {option}\"$sortie_dir\"\n",
                    quote_path(sortie)
                )
            };
            sortie.map(line).unwrap_or_default()
        };
        work += &section(
            "Stop here if the programs or the data are no longer those that were submitted.",
            &check(self.supervision.check_at_start, ""),
        );
        let guard = self.build_stamp.map(|(file, stamp)| {
            format!(
                "if [[ $(cat {}) != {} ]]; then\n    \
                     echo 'sortie: the build folder has changed since this job was submitted; run it again' >&2\n    \
                     exit 1\nfi\n",
                quote_path(file),
                quote(stamp)
            )
        });
        let guard = guard.map(|lines| {
            section(
                "The job uses the build folder, which is not frozen.",
                &format!("sortie_note stage build\n{lines}"),
            )
        });
        work += guard.as_deref().unwrap_or_default();
        work += &section("The image must be the one that was checked.", &self.image_guard());
        work += &section("Before the profiler.", self.profiling.map_or("", |it| &it.before));
        if let Some(before) = &self.before {
            work += &section(
                "The recipe's `before`.",
                &format!("sortie_note stage before\n{before}set -e\ncd \"$sortie_dir\"\n"),
            );
        }
        if let Some(probe) = self.probe {
            let words = Word::command_line(self.launcher.iter().chain(probe));
            work += &section(
                "Where the ranks run, for the record. A failure here only leaves that unknown.",
                &format!(
                    "timeout --foreground {PROBE_SECONDS} {words} \\\n    </dev/null >{} 2>&1 || :\n",
                    names::PLACEMENT
                ),
            );
        }
        work += &section(
            "The command.",
            &format!("sortie_note stage command\n{}", self.command_lines()),
        );
        work += &section(
            "The profiler's later steps. A failure here leaves the verdict and the raw files.",
            self.profiling.map_or("", |it| &it.after),
        );
        if let Some(after) = &self.after {
            // In a shell of its own, where `exit 0` is a success.
            work += &section(
                "The recipe's `after`.",
                &format!("sortie_note stage after\n(\n{after}:\n)\n"),
            );
        }
        work += &section(
            "The data must still be as it was.",
            &check(self.supervision.check_at_end, "--at-end "),
        );
        work + guard.as_deref().unwrap_or_default()
    }

    fn image_guard(&self) -> String {
        let Some((image, stamp)) = self.image_stamp else { return String::new() };
        format!(
            "sortie_note stage image\nif [[ $(stat -Lc '%s %Y' {}) != {} ]]; then\n    \
                 echo 'sortie: the image has changed since this job was submitted; run it again' >&2\n    \
                 exit 1\nfi\n",
            quote_path(image),
            quote(stamp)
        )
    }

    fn command_lines(&self) -> String {
        let fresh = self.command_line(self.command);
        match self.supervision.restart {
            Some((pattern, restart)) => format!(
                "if compgen -G {} >/dev/null; then # there is a checkpoint\n{}\nelse\n{fresh}\nfi\n",
                quote(pattern),
                self.command_line(restart)
            ),
            None => fresh + "\n",
        }
    }

    fn command_line(&self, words: &[Word]) -> String {
        let words =
            &[&self.container[..], self.profiling.map_or(&[][..], |it| &it.words), words].concat();
        let command = Word::command_line(words);
        // `exec` finds a program even when bash has a builtin of the same name, such as `test`.
        if self.launcher.is_empty() {
            return format!("(exec {command})");
        }
        let launcher = Word::command_line(self.launcher);
        // mpiexec would take a lone colon to start a second program.
        match words.iter().all(|word| word.as_literal().is_some_and(|text| text != ":")) {
            true => format!("{launcher} \\\n    {command}"),
            false => format!("{launcher} \\\n    bash -c {}", quote(&format!("exec {command}"))),
        }
    }

    fn closing(&self) -> String {
        let ask_slurm = match self.host {
            Host::Local => "",
            Host::Batch | Host::Allocation => {
                "# Slurm often signals the ranks before this script, so ask whether it is ending the job.\n\
                 unset \"${!SQUEUE_@}\" SLURM_CLUSTERS SLURM_TIME_FORMAT\n\
                 sortie_note slurm \"$(timeout 30 squeue -a -h -t all -j \"$SLURM_JOB_ID\" -O State:30,Reason:60,PreemptTime:30 | grep -m1 '^[A-Z_]\\+  ')\"\n"
            }
        };
        let wait_on = match self.supervision.warning {
            Some(_) => "[[ -z ${warned:-} ]] || wait # the warning cut that wait short\n",
            None => "",
        };
        let end = self.supervision.at_end.map(|sortie| {
            format!(
                "# Requeue if the time ran out; fail if a wrong answer must stop the jobs that come next.\n\
                 {} supervise end \"$sortie_dir\" || status=$((status ? status : 1))\n",
                quote_path(sortie)
            )
        });
        let end = end.unwrap_or_default();
        format!(
            r#"
sortie_note finished
) </dev/null &
status=0
wait $! || status=$?
{wait_on}trap '' TERM
{ask_slurm}# Programs seldom notice that their output is not being written.
command -p head -c 65536 /dev/zero >.room || sortie_note full
command -p rm -f .room
sortie_note exited "$status"
{end}wait # for a program that is still writing its checkpoint
exit "$status"
"#
        )
    }
}

fn section(heading: &str, lines: &str) -> String {
    if lines.is_empty() { String::new() } else { format!("\n# {heading}\n{lines}") }
}
