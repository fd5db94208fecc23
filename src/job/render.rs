//! Renders a `JobPlan` as the script `job.sh`.
//!
//! The work runs in a background shell, so that the script can note a signal at once and still
//! wait for the program to stop. `record::verdict` reads the notes.

use std::path::{Path, PathBuf};

use super::{JobPlan, LauncherKind, Supervision, names};
use crate::binary::Pmi;
use crate::host::Word;
use crate::host::shell::{comment, quote, quote_path};
use crate::shape::JobHost;
use crate::slurm::{self, directives, variable};

/// The limit for the probe of the placement. A launch on thousands of nodes takes far less.
const PROBE_SECONDS: u32 = 180;

/// Ends the script unless the lines before it succeeded. `set -e` overlooks `a && b` and `! a`.
const MUST_SUCCEED: &str =
    "sortie_status=$?\nset -e\n((sortie_status == 0)) || exit \"$sortie_status\"\n";

/// The headings and the line by which `amend` finds the parts of a stored script.
pub(super) const ENVIRONMENT: &str = "The environment of the build.";
pub(super) const PLACEMENT: &str = "The placement.";
pub(super) const BEFORE: &str = "The recipe's `before`.";
pub(super) const COMMAND: &str = "The command.";
pub(super) const AFTER: &str = "The recipe's `after`.";
pub(super) const INPUTS_NOTED: &str = "sortie_ask inputs\n";

/// The script of a job in which the runs that `leader` lists take turns, or go side by side.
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

impl JobPlan {
    pub fn render(&self) -> String {
        let Some(supervision) = &self.supervision else { return self.standalone() };
        let work = self.work(supervision);
        let (header, opening) = (self.header(&work), self.opening(supervision, &work));
        [header, opening, work, self.closing(supervision)].concat()
    }

    /// The work as a person would write it, with no notes for sortie.
    fn standalone(&self) -> String {
        let before =
            self.before.iter().map(|bash| format!("here=$PWD\n{bash}{MUST_SUCCEED}cd \"$here\"\n"));
        let work = [
            section("The environment.", &(self.forgetting().to_owned() + self.setup.for_script())),
            section("The inputs.", &self.inputs.staging),
            section("The placement.", &self.launch.binding.lines),
            section("Before the command.", &String::from_iter(before)),
            section("Where the ranks meet.", &self.meeting()),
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
        let has_quoted_dollar =
            |line: &str| line.split('\'').skip(1).step_by(2).any(|it| it.contains(['$', '`']));
        if memchr::memchr(b'\'', work.as_bytes()).is_some() && work.lines().any(has_quoted_dollar) {
            script +=
                "# shellcheck disable=SC2016 # single quotes keep a $ from this shell on purpose\n";
        }
        script
    }

    fn opening(&self, supervision: &Supervision, work: &str) -> String {
        // The folder's own name could occur anywhere by chance, so the search includes the one above it.
        let name: PathBuf =
            self.dir.iter().skip(self.dir.iter().count().saturating_sub(2)).collect();
        let is_tied = supervision.is_tied_to_dir || work.contains(&*name.to_string_lossy());
        let guard = guard_against_copies(!is_tied);
        let (attempt, number) = match self.host.is_under_slurm() {
            true => (slurm::script::ATTEMPT, format!(" \"{}\"", slurm::script::JOB_NUMBER)),
            false => ("$$ 0", String::new()),
        };
        // A program that can be continued may requeue itself, and must then know that it is a task.
        let may_requeue = supervision.signal.is_some() || self.inputs.checkpoint.is_some();
        let naming = match self.host {
            JobHost::Batch if may_requeue => [slurm::script::NAME_JOB, ""],
            JobHost::Batch => [slurm::script::NAME_JOB, slurm::script::HIDE_ARRAY],
            JobHost::Allocation => [slurm::script::NAME_ALLOCATION, ""],
            JobHost::Local => ["", ""],
        };
        let own_output = match self.dir.to_string_lossy().contains('\\') && self.host.is_batch() {
            true => slurm::script::redirect_output(names::OUTPUT),
            false => String::new(),
        };
        format!(
            r#"
sortie_dir={dir}
{guard}cd "$sortie_dir" || exit
{own_output}{naming}
# Status 0 does not prove that a job ran undisturbed, so it notes what happens for sortie to judge.
sortie_note() {{
    local written
    written=$(command -p stat -c %s "$sortie_dir/{output}" 2>/dev/null) || written=0
    printf '%(%s)T %s\n' -1 "{attempt} $written $*" >>"$sortie_dir/{events}"
}}
trap 'sortie_note signalled' TERM
{warning}sortie_note started "$HOSTNAME"{number}

# The monitor writes the output, so that none is lost unnoticed, and tells new results from old files.
sortie_program={sortie}
export {monitor}=$$.$RANDOM$RANDOM
export PYTHONUNBUFFERED=${{PYTHONUNBUFFERED-1}} # or a job that is killed loses its last lines
exec 9> >(exec "$sortie_program" supervise monitor "$sortie_dir")
sortie_ask() {{ "$sortie_program" supervise ask "$1"; }}

(
set -e
trap 'sortie_note stopped $?; exit 143' TERM
"#,
            sortie = quote_path(&supervision.sortie),
            monitor = names::MONITOR,
            naming = naming.concat(),
            dir = quote_path(&self.dir),
            warning = self.signal_trap(supervision),
            output = names::OUTPUT,
            events = names::EVENTS,
        )
    }

    /// The script takes the signal and passes it on, so that it knows why the program stops.
    fn signal_trap(&self, supervision: &Supervision) -> String {
        let Some(stop) = supervision.signal else { return String::new() };
        let has_workers = self.launch.rendezvous.as_ref().is_some_and(|it| it.binds_workers);
        let pass_on = match self.launch.binding.launcher.kind {
            LauncherKind::Srun if self.host.is_batch() && !self.is_seated => {
                slurm::script::signal_steps(stop.signal)
            }
            kind if kind == LauncherKind::Own || has_workers => {
                format!("pkill -{} -P \"$(pgrep -d, -P \"$!\")\"", stop.signal)
            }
            _ => format!("pkill -{} -P \"$!\"", stop.signal),
        };
        format!(
            "# Before the time limit: tell the program, and start nothing after it.\n\
             trap 'sortie_note warned; warned=yes; {pass_on}; kill \"$!\"' {}\n",
            stop.signal_for_script()
        )
    }

    fn work(&self, supervision: &Supervision) -> String {
        let Self { inputs, launch, .. } = self;
        let sortie = quote_path(&supervision.sortie);
        let call = |step: &str| [&sortie, " supervise ", step, " \"$sortie_dir\"\n"].concat();
        let verify = |step: &str| format!("sortie_note stage check\n{}", call(step));
        let only_if =
            |is_wanted: bool, lines: String| if is_wanted { lines } else { String::new() };
        let build_guard = supervision.build_stamp.iter().map(|(file, stamp)| {
            let lines =
                stamp_guard("build", "build folder", &format!("cat {}", quote_path(file)), stamp);
            section("The job uses the build folder, which is not frozen.", &lines)
        });
        let build_guard = String::from_iter(build_guard);
        let image_guard = launch.container.iter().flat_map(|it| &it.stamp).map(|(image, stamp)| {
            stamp_guard("image", "image", &format!("stat -Lc '%s %Y' {}", quote_path(image)), stamp)
        });
        let before = self.before.iter().map(|bash| {
            format!("sortie_note stage before\n{bash}{MUST_SUCCEED}cd \"$sortie_dir\"\nsortie_ask before\n")
        });
        let probe = launch.binding.probe.iter().map(|probe| {
            let words = Word::command_line(launch.binding.words().iter().chain(probe));
            let file = names::PLACEMENT;
            format!("timeout --foreground {PROBE_SECONDS} {words} \\\n    </dev/null >{file} 2>&1 || :\n")
        });
        let share = self.share.iter().map(|it| {
            slurm::script::as_own_job(&it.id, &it.ranks, it.cpus_per_rank, it.gpus_per_node)
        });
        // `after` runs in a shell of its own, where `exit 0` is a success.
        let has_goal = inputs.checkpoint.is_some();
        let after = self.after.iter().map(|bash| match has_goal {
            true => format!(
                "if [[ -z $sortie_short ]]; then\nsortie_note stage after\n(\n{bash})\nfi\n"
            ),
            false => format!("sortie_note stage after\n(\n{bash})\n"),
        });
        let goal = format!("sortie_ask results\nsortie_short=$({})\n", call("goal").trim_end());
        [
            "if sortie_ask start; then exec >&9 2>&1; fi\nexec 9>&-\n".into(),
            section(
                "Stop here if a run that this one depends on has not passed, or its attempts are spent.",
                &only_if(supervision.asks_at_start, call("begin")),
            ),
            section(
                "The run's own copies of its inputs.",
                &(inputs.lines() + &only_if(!inputs.copies.is_empty(), "sortie_note stage environment\n".into())),
            ),
            section(
                "The project, as it was at the submission.",
                &only_if(supervision.copies_project, format!("sortie_note stage inputs\n{}sortie_note stage environment\n", call("project"))),
            ),
            section("The run's part of the allocation, as a job of its own would see it.", &String::from_iter(share)),
            section(ENVIRONMENT, &(self.forgetting().to_owned() + self.setup.for_run())),
            section(
                "While it runs beside others, this folder has an srun that keeps it on its own cores and GPUs.",
                &only_if(self.is_seated && self.host.is_under_slurm(), format!("PATH=$sortie_dir/{}:$PATH\n", names::COMMANDS)),
            ),
            section("A step waits for the steps that hold what it needs, and those may never end.", &self.sharing()),
            section(
                "Stop here if the programs or the data are no longer those that were submitted.",
                &only_if(supervision.verifies_at_start, verify("verify")),
            ),
            build_guard.clone(),
            section("The image must be the one that was checked.", &String::from_iter(image_guard)),
            section("What the folder holds by now is no result.", INPUTS_NOTED),
            section(PLACEMENT, &launch.binding.lines),
            section("Before the profiler.", launch.profiling.as_ref().map_or("", |it| &it.before)),
            section(BEFORE, &String::from_iter(before)),
            section(
                "Where the ranks run, for the record. A failure here only leaves that unknown.",
                &String::from_iter(probe),
            ),
            section("Where the ranks meet.", &self.meeting()),
            section(COMMAND, &self.monitored_command(supervision)),
            section(
                "The profiler's later steps. A failure here leaves the verdict and the raw files.",
                launch.profiling.as_ref().map_or("", |it| &it.after),
            ),
            section("With `until`, an attempt that is short of the goal is followed by another.", &only_if(has_goal, goal)),
            section(AFTER, &String::from_iter(after)),
            section(
                "The data must still be as it was.",
                &only_if(supervision.verifies_at_end, verify("verify --at-end")),
            ),
            build_guard,
        ]
        .concat()
    }

    fn sharing(&self) -> String {
        if self.share.is_none() {
            return String::new();
        }
        // What `mpiexec` or the recipe's own bash will ask of Slurm cannot be tried beforehand.
        let launcher = &self.launch.binding.launcher;
        let is_only_launch =
            launcher.kind == LauncherKind::Srun && self.before.is_none() && self.after.is_none();
        slurm::script::share_if_busy(
            is_only_launch.then(|| Word::command_line(&launcher.words())).as_deref(),
        )
    }

    fn command_lines(&self) -> String {
        let fresh = self.command_line(&self.launch.command);
        match self.inputs.checkpoint.as_ref().zip(self.launch.restart.as_ref()) {
            Some((pattern, restart)) => format!(
                "if compgen -G {} >/dev/null; then # there is a checkpoint\n{}{}\nelse\n{fresh}\nfi\n",
                quote(pattern),
                if self.supervision.is_some() { "sortie_note restart\n" } else { "" },
                self.command_line(restart)
            ),
            None => fresh + "\n",
        }
    }

    /// The command, with its stdout and its stderr kept apart on their way to the monitor.
    fn monitored_command(&self, supervision: &Supervision) -> String {
        let launcher = &self.launch.binding.launcher;
        // With one of these options or variables, the user has chosen the form of srun's output.
        let is_option = |word: &Word| {
            matches!(word.as_literal(), Some("-l" | "--label" | "-u" | "--unbuffered"))
        };
        let is_set =
            |name: &str| self.setup.sets(name) || self.before.iter().any(|it| it.contains(name));
        let is_chosen = launcher.options.iter().any(is_option)
            || [variable::LABELIO, variable::UNBUFFEREDIO].into_iter().any(is_set);
        let default =
            |(name, value): &(&str, &str)| format!("export {name}=${{{name}-{}}}\n", quote(value));
        // Slurm's PMIx server drops the messages of Open MPI 5.
        let may_lose_abort =
            launcher.kind != LauncherKind::Srun || launcher.serves() == Some(Pmi::Pmix);
        let variables = supervision.abort_variables.iter().filter(|_| may_lose_abort);
        let variables = String::from_iter(variables.map(default));
        let (request, first, last) = match launcher.kind {
            LauncherKind::Srun if self.launch.ranks > 1 && !is_chosen => {
                ("labelled", variables + slurm::script::LABEL_OUTPUT, slurm::script::STOP_LABELLING)
            }
            _ => ("streams", variables, ""),
        };
        format!(
            "sortie_note stage command\nsortie_streams=$(sortie_ask {request})\n\
             {first}{{\n{}}} >\"${{sortie_streams% *}}\" 2>\"${{sortie_streams#* }}\"\n{last}sortie_ask flush\n",
            self.command_lines()
        )
    }

    fn closing(&self, supervision: &Supervision) -> String {
        let ask_slurm = if self.host.is_under_slurm() { slurm::script::NOTE_STATE } else { "" };
        let wait_on = match supervision.signal {
            Some(_) => "[[ -z ${warned:-} ]] || wait \"$work\" # the warning cut that wait short\n",
            None => "",
        };
        let removal = match supervision.copies_project {
            true => format!(
                "# The folder keeps only what the job wrote, unless the program is still stopping.\n\
                 kill -0 \"$work\" 2>/dev/null || {} supervise project --remove \"$sortie_dir\"\n",
                quote_path(&supervision.sortie)
            ),
            false => String::new(),
        };
        let end = match supervision.asks_at_end {
            true => format!(
                "# Requeue if there is more to do; fail if a wrong answer must stop the jobs that come next.\n\
                 {} supervise end \"$sortie_dir\" || status=$((status ? status : 1))\n",
                quote_path(&supervision.sortie)
            ),
            false => String::new(),
        };
        format!(
            r#"
sortie_note finished
) </dev/null &
work=$!
status=0
wait "$work" || status=$?
{wait_on}trap '' TERM
{ask_slurm}doubt=$(sortie_ask end) || doubt='its monitor did not start or was killed; the node must see the store'
{removal}sortie_note exited "$status" "$doubt"
{end}wait "$work" 2>/dev/null # for a program that is still writing its checkpoint
sortie_ask flush
exit "$status"
"#
        )
    }
}

/// Lines that stop the job unless `command` still prints `stamp`, which describes `what`.
fn stamp_guard(stage: &str, what: &str, command: &str, stamp: &str) -> String {
    format!(
        "sortie_note stage {stage}\nif [[ $({command}) != {} ]]; then\n    \
             echo 'sortie: the {what} has changed since this job was submitted; run it again' >&2\n    \
             exit 1\nfi\n",
        quote(stamp)
    )
}

pub(super) fn section(heading: &str, lines: &str) -> String {
    if lines.is_empty() { String::new() } else { ["\n# ", heading, "\n", lines].concat() }
}
