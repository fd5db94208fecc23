//! `job.sh`.
//!
//! The work runs in a background shell, so that the script can note a signal at once and still
//! wait for the program to stop. `record::verdict` reads the notes.

use std::path::{Path, PathBuf};

use super::binding::Starter;
use super::{Inputs, Profiling, Setup, names};
use crate::host::Word;
use crate::host::shell::{comment, quote, quote_path};
use crate::recipe::StopSignal;
use crate::shape::JobHost;
use crate::slurm::SRUN;
use crate::slurm::directives;
use crate::slurm::variable;

/// A launch on thousands of nodes takes well under this.
const PROBE_SECONDS: u32 = 180;

/// Ends the script unless the lines before it succeeded. `set -e` overlooks `a && b` and `! a`.
const MUST_SUCCEED: &str =
    "sortie_status=$?\nset -e\n((sortie_status == 0)) || exit \"$sortie_status\"\n";

pub struct Script<'a> {
    pub title: String,
    pub host: JobHost,
    /// For `sbatch`, each one unquoted word.
    pub options: Vec<String>,
    pub dir: &'a Path,
    pub setup: &'a Setup,
    /// A file, and what it must hold for the build folder to be the one that was submitted.
    pub build_stamp: Option<&'a (PathBuf, String)>,
    pub inputs: Inputs<'a>,
    /// Something beside the script names `dir`, so a copy of that folder cannot run by itself.
    pub is_tied_to_dir: bool,
    /// The copy of sortie that monitors the job. The checks read the script without it.
    pub monitor: Option<&'a Path>,
    /// Defaults under which an MPI that srun does not start reports each `MPI_Abort`.
    pub abort_variables: Vec<(&'a str, &'a str)>,
    pub before: Option<String>,
    pub launcher: &'a [Word],
    /// Started like the command, before it, to report the placement.
    pub probe: Option<&'a [Word]>,
    /// What starts a container around the command and its profiler.
    pub container: Vec<Word>,
    /// The image, and its size and time when the job was submitted.
    pub image_stamp: Option<&'a (PathBuf, String)>,
    pub command: &'a [Word],
    pub stdin: Option<&'a Path>,
    pub ranks: u32,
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
    pub warning: Option<StopSignal>,
    /// A pattern, and the command once it matches.
    pub restart: Option<(&'a str, &'a [Word])>,
}

/// The script of a job in which the runs that `leader` lists take turns.
pub fn pack_script(title: &str, options: &[String], leader: &Path, sortie: &Path) -> String {
    let directives = directives(options);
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
        let before = self
            .before
            .as_ref()
            .map(|bash| format!("here=$PWD\n{bash}{MUST_SUCCEED}cd \"$here\"\n"));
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
        if self.host.is_batch() {
            script += &directives(&self.options);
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
            JobHost::Local => "$$ 0",
            JobHost::Batch | JobHost::Allocation => "$SLURM_JOB_ID ${SLURM_RESTART_COUNT:-0}",
        };
        let own_output = match self.dir.to_string_lossy().contains('\\') && self.host.is_batch() {
            true => format!(
                "# Slurm 26 drops each backslash from the path of the output.\n[[ -z $SLURM_JOB_ID || /dev/stdout -ef {0} ]] || exec >>{0} 2>&1\n",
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
{monitor}
(
set -e
trap 'sortie_note stopped $?; exit 143' TERM
"#,
            monitor = self.monitor_lines(),
            dir = quote_path(self.dir),
            warning = self.warning_trap(),
            output = names::OUTPUT,
            events = names::EVENTS,
        )
    }

    fn monitor_lines(&self) -> String {
        let Some(sortie) = self.monitor.map(quote_path) else { return String::new() };
        format!(
            r#"
# The monitor writes the output, so that none is lost unnoticed, and tells new results from old files.
sortie_program={sortie}
export {variable}=$$.$RANDOM$RANDOM
exec 9> >(exec "$sortie_program" supervise monitor "$sortie_dir")
sortie_ask() {{ "$sortie_program" supervise ask "$1"; }}
"#,
            variable = names::MONITOR
        )
    }

    /// The line that waits for the monitor to take in `request`.
    fn ask(&self, request: &str) -> String {
        self.monitor.map(|_| format!("sortie_ask {request}\n")).unwrap_or_default()
    }

    /// The script takes the signal and passes it on, so that it knows why the program stops.
    fn warning_trap(&self) -> String {
        let Some(warning) = self.supervision.warning else { return String::new() };
        let is_srun =
            self.launcher.first().is_some_and(|program| program.to_string().ends_with(SRUN));
        let pass_on = match (is_srun, self.host) {
            (true, JobHost::Batch) => {
                format!("scancel --signal={} \"$SLURM_JOB_ID\"", warning.signal)
            }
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
        let start = "if sortie_ask start; then exec >&9 2>&1; fi\nexec 9>&-\n";
        let mut work = self.monitor.map_or("", |_| start).to_owned();
        work += &section(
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
        work += &section("What the folder holds by now is no result.", &self.ask("inputs"));
        work += &section("Before the profiler.", self.profiling.map_or("", |it| &it.before));
        if let Some(before) = &self.before {
            work += &section(
                "The recipe's `before`.",
                &format!(
                    "sortie_note stage before\n{before}{MUST_SUCCEED}cd \"$sortie_dir\"\n{}",
                    self.ask("before")
                ),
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
            &format!("sortie_note stage command\n{}", self.monitored(self.command_lines())),
        );
        work += &section(
            "The profiler's later steps. A failure here leaves the verdict and the raw files.",
            self.profiling.map_or("", |it| &it.after),
        );
        if let Some(after) = &self.after {
            // In a shell of its own, where `exit 0` is a success.
            work += &section(
                "The recipe's `after`.",
                &format!("sortie_note stage after\n(\n{after})\n"),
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
                "if compgen -G {} >/dev/null; then # there is a checkpoint\n{}{}\nelse\n{fresh}\nfi\n",
                quote(pattern),
                self.monitor.map_or("", |_| "sortie_note restart\n"),
                self.command_line(restart)
            ),
            None => fresh + "\n",
        }
    }

    fn command_line(&self, words: &[Word]) -> String {
        let words =
            &[&self.container[..], self.profiling.map_or(&[][..], |it| &it.words), words].concat();
        // Each rank opens the file itself, since launchers pass it to one rank only, or stall on a large one.
        let stdin = self.stdin.map(|file| format!(" <{}", quote_path(file))).unwrap_or_default();
        let command = Word::command_line(words) + &stdin;
        let has_own_streams =
            self.monitor.is_some() && self.ranks > 1 && self.starter() == Starter::Mpiexec;
        let inner = if has_own_streams {
            "\"$sortie_program\" supervise attach \"$sortie_dir\" -- \\\n    "
        } else {
            ""
        };
        // `exec` finds a program even when bash has a builtin of the same name, such as `test`.
        if self.launcher.is_empty() {
            return format!("(exec {command})");
        }
        let launcher = Word::command_line(self.launcher);
        // mpiexec would take a lone colon to start a second program.
        let is_plain = |word: &Word| word.as_literal().is_some_and(|text| text != ":");
        let command = match stdin.is_empty() && words.iter().all(is_plain) {
            true => command,
            false => format!("bash -c {}", quote(&format!("exec {command}"))),
        };
        format!("{launcher} \\\n    {inner}{command}")
    }

    /// The launcher may stand behind `env`.
    fn starter(&self) -> Starter {
        let known = self.launcher.iter().map(Starter::of).find(|it| *it != Starter::Other);
        known.unwrap_or(if self.launcher.is_empty() { Starter::Shell } else { Starter::Other })
    }

    /// `lines` with their stdout and their stderr kept apart on their way to the monitor.
    fn monitored(&self, lines: String) -> String {
        if self.monitor.is_none() {
            return lines;
        }
        // With one of these, the user has chosen the form of srun's output.
        let has_option =
            |word: &Word| ["-l", "--label", "-u", "--unbuffered"].contains(&&*word.to_string());
        let is_set =
            |name: &&str| self.setup.sets(name) || self.before.iter().any(|it| it.contains(name));
        let is_chosen = self.launcher.iter().any(has_option)
            || [variable::LABELIO, variable::UNBUFFEREDIO].iter().any(is_set);
        let default =
            |(name, value): &(&str, &str)| format!("export {name}=${{{name}-{}}}\n", quote(value));
        let (request, first, last) = match self.starter() {
            Starter::Srun if self.ranks > 1 && !is_chosen => (
                "labelled",
                "unset SLURM_UNBUFFEREDIO\n\
                 export SLURM_LABELIO=1 # the monitor joins long lines by these labels, and takes them off\n".into(),
                "unset SLURM_LABELIO\n",
            ),
            Starter::Srun => ("streams", String::new(), ""),
            _ => ("streams", self.abort_variables.iter().map(default).collect(), ""),
        };
        format!(
            "sortie_streams=$(sortie_ask {request})\n{first}{{\n{lines}}} >\"${{sortie_streams% *}}\" 2>\"${{sortie_streams#* }}\"\n\
             {last}sortie_ask flush\n"
        )
    }

    fn closing(&self) -> String {
        let ask_slurm = match self.host {
            JobHost::Local => "",
            JobHost::Batch | JobHost::Allocation => {
                "# Slurm often signals the ranks before this script, so ask whether it is ending the job.\n\
                 unset \"${!SQUEUE_@}\" SLURM_CLUSTERS SLURM_TIME_FORMAT\n\
                 sortie_note slurm \"$(timeout 30 squeue -a -h -t all -j \"$SLURM_JOB_ID\" -O State:30,Reason:60,PreemptTime:30 | grep -m1 '^[A-Z_]\\+  ')\"\n"
            }
        };
        let wait_on = match self.supervision.warning {
            Some(_) => "[[ -z ${warned:-} ]] || wait \"$work\" # the warning cut that wait short\n",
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
        let ask_monitor = self.monitor.map_or("", |_| {
            "doubt=$(sortie_ask end) || doubt='its monitor did not start or was killed; the node must see the store'\n"
        });
        let flush = self.ask("flush");
        format!(
            r#"
sortie_note finished
) </dev/null &
work=$!
status=0
wait "$work" || status=$?
{wait_on}trap '' TERM
{ask_slurm}{ask_monitor}sortie_note exited "$status" "$doubt"
{end}wait "$work" 2>/dev/null # for a program that is still writing its checkpoint
{flush}exit "$status"
"#
        )
    }
}

fn section(heading: &str, lines: &str) -> String {
    if lines.is_empty() { String::new() } else { format!("\n# {heading}\n{lines}") }
}
