//! The Python that a launch starts, and what its code imports.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::rc::Rc;

use super::bash::{Call, is_known};
use super::commands::COMMANDS;
use super::launch::Launch;
use super::outside::Outside;
use super::rank::interpreter;
use super::rules::Rule;
use super::view::{JobView, is_module};
use super::{CheckContext, LARGEST_WRAPPER};
use crate::diagnostic::{Finding, Severity};
use crate::host::{Environment, files};
use crate::python::{Activation, Code, Entry, Installation, LauncherCall, UnsuitedBuild};

/// The text of further Python scripts is not searched.
const MOST_SCRIPTS: usize = 8;

/// One start of Python in a job.
pub struct PythonLaunch {
    pub installation: Installation,
    pub imports: BTreeSet<String>,
    pub environment: Environment,
    /// Whether the job itself names this Python, by its path or by entering its environment.
    pub is_named: bool,
}

/// Finds the Python of each launch. The launches of a loop mostly share one.
pub(super) struct PythonFinder<'a> {
    view: &'a JobView<'a>,
    context: &'a CheckContext<'a>,
    outside: &'a Outside<'a>,
    known: HashMap<String, Option<Rc<PythonLaunch>>>,
}

/// The finding on a framework that cannot use the job's GPUs.
pub fn framework_finding(unsuited: UnsuitedBuild) -> Finding {
    let (rule, severity) = rule_for(&unsuited);
    Finding::new(rule.as_str(), severity, unsuited.message, unsuited.fix)
}

pub(super) fn rule_for(unsuited: &UnsuitedBuild) -> (Rule, Severity) {
    let rule = if unsuited.is_cpu_only { Rule::CpuOnlyFramework } else { Rule::WrongGpuArch };
    (rule, if unsuited.is_fatal { Severity::Error } else { Severity::Warning })
}

impl<'a> PythonFinder<'a> {
    pub fn new(view: &'a JobView, context: &'a CheckContext, outside: &'a Outside) -> Self {
        Self { view, context, outside, known: HashMap::new() }
    }

    pub fn of(&mut self, launch: &Launch) -> Option<Rc<PythonLaunch>> {
        let rank = Some(launch.first()).filter(|it| !it.in_container && !it.is_utility())?;
        let words = Vec::from_iter(rank.words.iter().map(|word| word.value.clone()));
        let (starter, base) = (words.first()?, self.context.folders.first()?);
        let file = |path: &str| self.outside.find(&rank.state.resolve(path));
        let entry = match entry_of(&words) {
            Some(Entry::Script(path)) => Entry::Script(file(path.to_str()?)?),
            Some(other) => other,
            None => Entry::Script(file(starter).filter(|path| {
                let text = files::read_text(path, LARGEST_WRAPPER).unwrap_or_default();
                interpreter(&text).is_some_and(|name| COMMANDS.is_python(name))
            })?),
        };
        let entered = self.conda_entered_before(launch);
        let environment = entered.clone().unwrap_or_default().applied_to(rank.state.environment());
        let searched = ["PATH", "PYTHONPATH"].map(|name| environment.get(name).unwrap_or_default());
        let key = format!("{:?}", (starter, &entry, searched, &rank.state.folder));
        let find = || {
            let path =
                if starter.contains('/') { file(starter)? } else { environment.which(starter)? };
            let folder = base.join(&rank.state.folder);
            let installation = Installation::behind(&path, &environment, &folder)?;
            // Each point of a sweep comes here, so its code is read only where that can matter.
            if !self.context.is_hand_written() && installation.find("mpi4py").is_empty() {
                return None;
            }
            let is_entered = rank.state.exported("VIRTUAL_ENV").is_some_and(|it| {
                it.place.is_some() && installation.prefix == Path::new(&it.value)
            });
            let is_by_path = starter.contains('/') && COMMANDS.is_python(starter);
            let is_named =
                is_by_path || is_entered || entered.as_ref().is_some_and(|it| !it.is_lost);
            let is_lost = !is_known(searched[1]) || (entered.is_some() && !is_named);
            let folders = [&[folder][..], &self.context.folders].concat();
            let imports = (!is_lost).then(|| Code::read(&entry, &folders).imports)?;
            Some(Rc::new(PythonLaunch {
                installation,
                imports,
                environment: environment.clone(),
                is_named,
            }))
        };
        self.known.entry(key).or_insert_with(find).clone()
    }

    /// The text of the Python scripts that the job starts, without the modules that these import.
    pub fn code(&self) -> String {
        let words = self.view.launches.iter().flat_map(|launch| {
            let rank = launch.first();
            let script = rank.words.iter().find(|word| word.value.ends_with(".py"));
            script.map(|word| rank.state.resolve(&word.value))
        });
        let read =
            |path: String| files::read_text(&self.outside.find(&path)?, LARGEST_WRAPPER).ok();
        BTreeSet::from_iter(words).into_iter().take(MOST_SCRIPTS).filter_map(read).collect()
    }

    /// What the last `conda activate` before `launch` has entered, if there is one.
    fn conda_entered_before(&self, launch: &Launch) -> Option<Activation> {
        let is_activation =
            |call: &Call| call.words.get(1).is_some_and(|it| it.value.ends_with("activate"));
        let earlier = &self.view.calls[..launch.position];
        let (last, later) = earlier[earlier.iter().rposition(is_activation)?..].split_first()?;
        let path_of = |call: &Call| call.state.exported("PATH").map(|it| it.value.clone());
        let line = Vec::from_iter(last.words.iter().map(|word| word.value.as_str())).join(" ");
        let entered =
            Activation::in_bash(&line, &last.state.environment(), self.context.folders.first()?);
        let is_sure = entered.prefix.is_some()
            && !later.iter().any(is_module)
            && path_of(last) == path_of(&launch.call);
        Some(if is_sure { entered } else { Activation { is_lost: true, ..Activation::default() } })
    }
}

/// What `words` run, if they start with Python or with a launcher such as torchrun.
fn entry_of(words: &[String]) -> Option<Entry> {
    if let Some(call) = LauncherCall::of_command(words) {
        return call.entry;
    }
    let is_entry = |word: &String| ["-m", "-um", "-c"].contains(&&**word) || word.ends_with(".py");
    let at = words.iter().position(is_entry).filter(|_| COMMANDS.is_python(&words[0]))?;
    match words[at].as_str() {
        "-c" => Some(Entry::Inline(words.get(at + 1)?.clone())),
        "-m" | "-um" => match LauncherCall::of_module(words.get(at + 1)?, at + 2, words) {
            Some(call) => call.entry,
            None => Some(Entry::Module(words[at + 1].clone())),
        },
        script => Some(Entry::Script(script.into())),
    }
}
