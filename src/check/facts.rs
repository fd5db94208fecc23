//! What bash, Slurm, the module system and the binaries say. Gathered before any rule runs.

use std::collections::HashMap;
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use super::CheckContext;
use super::bash::{Call, is_known};
use super::built::BuiltWith;
use super::commands::COMMANDS;
use super::launch::{Launch, Launcher};
use super::outside::{Loading, Outside};
use super::rank::interpreter;
use super::view::JobView;
use crate::binary::{self, BinaryReport};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Command, Environment, Output};
use crate::slurm::{Client, Version};

pub struct Facts {
    /// The job will see this machine's files and environment.
    pub is_here: bool,
    /// False for a script that sortie wrote, whose gaps are no news to anyone.
    pub is_hand_written: bool,
    /// The line and the words with which bash rejects the script.
    pub syntax_error: Option<(usize, String)>,
    pub modules: Vec<(Call, Loading)>,
    pub slurm_version: Option<Version>,
    /// What `sbatch --test-only` said, if it was asked.
    pub trial: Option<Result<Output>>,
    /// What `srun --mpi=list` printed, if it was asked.
    pub pmi_list: Option<String>,
    /// One for each launch.
    pub programs: Vec<Program>,
    pub launchers: Vec<Found>,
}

pub enum Program {
    /// Not a binary, or not one that the job is about.
    Other,
    NotFound,
    /// The job makes it itself.
    Built,
    Read(Rc<Result<BinaryReport>>, Option<BuiltWith>),
}

/// An MPI launcher on this machine.
pub enum Found {
    NotSought,
    Absent,
    /// With its links followed.
    At(PathBuf),
}

impl Facts {
    pub fn gather(view: &JobView, setting: &CheckContext, outside: Outside) -> Self {
        let mut reports = HashMap::new();
        let programs = view
            .launches
            .iter()
            .map(|it| program(view, it, setting, &outside, &mut reports))
            .collect();
        let client = Client::new(setting.environment);
        let names_pmi = setting.is_hand_written()
            && setting.is_on_cluster()
            && view.steps().any(|step| step.options.has("mpi"));
        let is_complete = view.has_directives() && view.blanks.is_empty();
        Self {
            is_here: setting.is_here,
            is_hand_written: setting.is_hand_written(),
            syntax_error: setting
                .is_hand_written()
                .then(|| syntax_error(view, setting.environment))
                .flatten(),
            slurm_version: match setting.is_on_cluster() && setting.tries_submission {
                true => setting.site.running_slurm_version(),
                false => setting.site.slurm_version,
            },
            trial: (setting.is_on_cluster() && setting.tries_submission && is_complete)
                .then(|| client.test_submission(setting.flags(), as_input(&view.source.text)?)),
            pmi_list: names_pmi.then(|| client.mpi_list().ok_or_log()).flatten(),
            programs,
            launchers: view.launches.iter().map(|launch| launcher(launch, setting)).collect(),
            modules: outside.modules.into_inner(),
        }
    }

    /// Whether every variable of a process is known, down to those that modules set.
    pub fn knows_environment(&self, launch: &Launch) -> bool {
        let state = &launch.first().state;
        let paths = ["PATH", "LD_LIBRARY_PATH"].into_iter().filter_map(|name| state.exported(name));
        self.is_here
            && !state.open
            && !launch.options.has("export")
            && paths.into_iter().all(|path| is_known(&path.value))
            && self.modules.iter().all(|(_, loading)| matches!(loading, Loading::Done))
    }
}

fn as_input(text: &str) -> Result<std::fs::File> {
    let mut file = tempfile::tempfile()?;
    file.write_all(text.as_bytes())?;
    file.rewind()?;
    Ok(file)
}

fn syntax_error(view: &JobView, environment: &Environment) -> Option<(usize, String)> {
    let text = &view.source.text;
    let is_bash = matches!(interpreter(text), None | Some("bash" | "sh"));
    // Bash would keep all the commands of a script that is past the limit, in hundreds of megabytes.
    view.script.as_ref().filter(|script| is_bash && !script.is_too_long)?;
    // A bare environment keeps start-up files and translations out of it.
    let bash = Command::new(environment.which("bash")?, &Environment::default());
    let output = bash.args(["-n", "-O", "extglob"]).stdin(as_input(text).ok()?);
    let output = output.output(Duration::from_secs(20)).ok().filter(|it| it.status == 2)?;
    let complaint = output.stderr.lines().find(|line| !line.contains(": warning: "))?;
    let (line, message) = complaint.split_once(": line ")?.1.split_once(": ")?;
    Some((line.parse().ok()?, message.to_owned()))
}

fn launcher(launch: &Launch, setting: &CheckContext) -> Found {
    let name = launch.call.words[0].known().filter(|name| !name.contains('/'));
    match name.filter(|_| launch.launcher == Launcher::Mpi && setting.is_here) {
        None => Found::NotSought,
        Some(name) => {
            let path = launch.call.state.environment().which(name);
            path.and_then(|path| path.canonicalize().ok()).map_or(Found::Absent, Found::At)
        }
    }
}

type Reports = HashMap<(PathBuf, Vec<String>), Rc<Result<BinaryReport>>>;

fn program(
    view: &JobView,
    launch: &Launch,
    setting: &CheckContext,
    outside: &Outside,
    reports: &mut Reports,
) -> Program {
    let rank = launch.first();
    let Some(word) = rank.words.first().filter(|_| !rank.in_container && !rank.is_utility()) else {
        return Program::Other;
    };
    let builds = |call: &Call| {
        call.words
            .iter()
            .take(if COMMANDS.is_launcher(call.words[0].file_name()) { usize::MAX } else { 1 })
            .any(|word| {
                COMMANDS.builders.has(word.file_name()) || COMMANDS.compiles(word.file_name())
            })
    };
    let is_path = word.value.contains('/');
    if (is_path && view.calls[..launch.position].iter().any(builds))
        || rank.state.written(&word.value).is_some()
    {
        return Program::Built;
    }
    let mut environment = rank.state.environment();
    let in_folder = || outside.find(&rank.state.resolve(&word.value));
    let path = match (is_path, launch.launcher) {
        (true, _) => in_folder(),
        (false, Launcher::None) => environment.which(&word.value),
        (false, _) => in_folder().or_else(|| environment.which(&word.value)),
    };
    let Some(path) = path else {
        return if is_path || launch.launcher != Launcher::None {
            Program::NotFound
        } else {
            Program::Other
        };
    };
    let is_system_tool =
        !is_path && ["/usr/bin", "/bin"].iter().any(|folder| path.starts_with(folder));
    if is_system_tool || !binary::is_elf(&path) {
        return Program::Other;
    }
    // The loader takes a relative folder from where the program runs.
    if let Some(folders) = environment.get("LD_LIBRARY_PATH") {
        let base = setting
            .folders
            .iter()
            .rfind(|folder| path.starts_with(folder))
            .or(setting.folders.first());
        let absolute = |folder| {
            base.into_iter()
                .fold(PathBuf::from(rank.state.resolve(folder)), |it, base| base.join(it))
        };
        let folders: Vec<String> =
            folders.split(':').map(|it| absolute(it).to_string_lossy().into_owned()).collect();
        environment.set("LD_LIBRARY_PATH", folders.join(":"));
    }
    let steering = ["LD_LIBRARY_PATH", "LD_PRELOAD"]
        .map(|name| environment.get(name).unwrap_or("").to_owned());
    let report = reports.entry((path.clone(), steering.into()));
    Program::Read(
        report.or_insert_with(|| Rc::new(binary::inspect(&path, &environment))).clone(),
        BuiltWith::of(&path),
    )
}
