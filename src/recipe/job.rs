//! A recipe's job: its `[job.NAME]` table, laid over `[defaults]`.

use std::num::NonZeroU32;
use std::sync::Arc;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Bash, Bind, CommandLine, Entries, Metric, Pack, ProfilerArgs, Scalar, ScalingKind, StopSignal,
    Variables, placeholder, point,
};
use crate::diagnostic::{Error, Result};
use crate::host::{Document, Words, keys_of};
use crate::shape::{Shape, TimeLimit};
use crate::slurm::options::Tool;

/// A job's keys, apart from those of the shape, `vary` and `cases`.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JobKeys {
    /// What each rank runs, in the run's folder: a list of words, or text split as a shell splits it
    pub command: Option<CommandLine>,
    /// Files and folders of which each run gets its own copy; `*` matches any part of a name, and `{ from = "a.in", to = "b.in" }` renames one
    pub inputs: Entries,
    /// Large files and folders that the job only reads. They are linked, and the run fails if they change
    pub data: Entries,
    /// Inputs whose placeholders are filled in
    pub templates: Entries,
    /// The file that each rank reads on its standard input; it becomes one of the inputs
    pub stdin: Option<String>,
    /// Bash to run once before the command; what it exports reaches the ranks
    pub before: Option<Bash>,
    /// Bash to run once after the command has succeeded
    pub after: Option<Bash>,
    /// If false, the command runs once with no launcher, as ctest must
    pub launch: Option<bool>,
    /// `auto`, `slurm`, `none`, or the CPUs of each rank on a node, such as ["0-7", "8-15"]
    pub bind: Bind,
    /// `mpi`, and packages that only this job uses
    pub needs: Words,
    /// Loaded after the build's
    pub modules: Words,
    /// The Python environment: `uv.lock`, a requirements file, a conda environment file, the folder of a venv or conda environment, or `none`
    pub python: Option<String>,
    /// The image that the command runs in: a SIF file, a sandbox folder, a `.def` file or a registry address; `none` for no image
    pub container: Option<String>,
    /// If false, the image keeps its own MPI
    pub host_mpi: Option<bool>,
    /// Environment variables
    pub env: Variables,
    /// Values for `{vars.NAME}`
    vars: IndexMap<String, Scalar>,
    /// How many times to run each point
    pub repeat: Option<NonZeroU32>,
    /// `strong` if the problem stays the same as the job grows, `weak` if it grows too; `compare` and `report` then show the speed-up
    pub scaling: Option<ScalingKind>,
    /// Rules of `sortie check` whose findings do not count for this job
    pub allow: Words,
    /// The most runs of the job's sweep that run at one time
    pub at_once: Option<NonZeroU32>,
    /// Run all the points in one Slurm job: in turn if true, so that their timings share the nodes, or at the same time if `side-by-side`, each on its own cores and GPUs
    pub pack: Pack,
    /// Jobs that must have passed before this one starts
    pub depends_on: Words,
    /// The file that the program saves its state in; `*` matches any part of a name
    pub checkpoint: Option<String>,
    /// The command once `checkpoint` exists
    pub restart: Option<CommandLine>,
    /// What to send the program before the time limit, and how many seconds before
    pub signal: Option<StopSignal>,
    /// A metric's name. The run goes on from its checkpoint, attempt after attempt, until that metric is as expected
    pub until: Option<String>,
    /// The most starts, whatever ended each of them
    pub attempts: Option<NonZeroU32>,
    /// A job that has used no CPU or GPU and written nothing for so long is stopped, and fails
    pub stop_if_idle: Option<TimeLimit>,
    /// Options in place of the usual ones of `run --profiler`; in a table, by profiler or by step
    pub profiler_args: Option<ProfilerArgs>,
    /// Values to read from the output
    pub metric: IndexMap<String, Metric>,
}

/// One job at one point of its sweep.
#[derive(Debug, Clone)]
pub struct Job {
    pub name: String,
    pub shape: Shape,
    /// What the point's case sets, by dotted key.
    pub case: point::Point,
    /// These are taken out of `keys`, which the points of a sweep can then share.
    pub vars: IndexMap<String, Scalar>,
    keys: Arc<JobKeys>,
    /// The merged table, for showing a mistake at its line.
    pub document: Document,
    /// The placeholders that `document` uses.
    placeholders: Arc<[String]>,
}

impl std::ops::Deref for Job {
    type Target = JobKeys;

    fn deref(&self) -> &JobKeys {
        &self.keys
    }
}

impl Job {
    pub(super) fn valid_keys() -> Vec<&'static str> {
        [keys_of::<Shape>(), keys_of::<JobKeys>(), &["vary", "cases"]].concat()
    }

    /// Refuses an unknown key. For an option of `sbatch` the nearest key would be a wrong guess, so the
    /// hint says how to pass the option.
    pub(super) fn check_keys(table: &Document) -> Result<()> {
        let valid = Self::valid_keys();
        // A key such as `input` is more likely a slip for `inputs` than sbatch's option of that name.
        let is_slip = |key: &str| valid.iter().any(|own| strsim::osa_distance(key, own) <= 2);
        let translated = table.keys().filter(|key| !valid.contains(key)).find_map(|key| {
            let option = key.replace('_', "-");
            let hint = match Shape::key_for_sbatch_option(&option) {
                Some(own) => format!("sortie has `{own}` for that"),
                None if Tool::Sbatch.long_names().any(|name| name == option) && !is_slip(key) => {
                    format!("`sbatch = [\"--{option}=...\"]` hands it to sbatch")
                }
                None => return None,
            };
            Some(error!("unknown key `{key}`").at(table.locate(&[key])).hint(hint))
        });
        translated.map_or_else(|| table.allow_only(&valid), Err)
    }

    /// Makes a job from `layers`, the lowest first, with `flags` over them all.
    pub(super) fn from_layers(name: &str, layers: &[&Document], flags: &Shape) -> Result<Self> {
        let mut document = Document::default();
        let mut shape = Shape::default();
        for layer in layers {
            document = document.under(layer);
            shape = shape.under(&layer.decode()?);
        }
        if document.has("sbatch") {
            shape.sbatch = document.decode::<Shape>()?.sbatch;
        }
        let mut keys: JobKeys = document.decode()?;
        Ok(Self {
            name: name.to_owned(),
            shape: shape.under(flags),
            case: point::Point::new(),
            vars: std::mem::take(&mut keys.vars),
            keys: keys.into(),
            placeholders: placeholder::used_in(&document).map(str::to_owned).collect(),
            document,
        })
    }

    /// As `from_layers` with the further layer `settings`, if that only gives `vars` numbers. The two jobs then
    /// share all else, also the document, since a number names no file and holds no placeholder.
    pub(super) fn with_vars(&self, settings: &Document) -> Option<Self> {
        let is_plain = |value: &Scalar| !matches!(value, Scalar::Text(_) | Scalar::List(_));
        let own: IndexMap<String, Scalar> =
            settings.keys().eq(["vars"]).then(|| settings.value("vars").ok()?)??;
        let mut job = self.clone();
        for (name, value) in own {
            if !is_plain(&value) || !job.vars.insert(name, value).as_ref().is_none_or(is_plain) {
                return None;
            }
        }
        Some(job)
    }

    /// The container image, or `None` for a native job.
    pub fn image(&self) -> Option<&str> {
        self.container.as_deref().filter(|image| !["", "none"].contains(image))
    }

    pub fn depend_on_nothing(&mut self) {
        Arc::make_mut(&mut self.keys).depends_on.0.clear();
    }

    /// Leaves the variable `name` as the caller's shell has it.
    pub fn inherit(&mut self, name: &str) {
        Arc::make_mut(&mut self.keys).env.0.shift_remove(name);
    }

    pub fn load_first(&mut self, modules: &[String]) {
        Arc::make_mut(&mut self.keys).modules.0.splice(..0, modules.iter().cloned());
    }

    /// Adds software that the recipe does not name for this job.
    pub fn also_use(&mut self, package: Option<&String>, modules: &[String]) {
        let package = package.filter(|name| !self.needs.contains(name));
        Arc::make_mut(&mut self.keys).needs.0.extend(package.cloned());
        Arc::make_mut(&mut self.keys).modules.0.extend_from_slice(modules);
    }

    pub fn launches(&self) -> bool {
        self.launch != Some(false)
    }

    /// The lists of files by their keys. Of two entries for one file, the later counts.
    pub fn files(&self) -> [(&'static str, &Entries); 3] {
        [("data", &self.data), ("inputs", &self.inputs), ("templates", &self.templates)]
    }

    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.placeholders.iter().map(String::as_str)
    }

    /// Refuses what no site could run.
    pub(super) fn validate(&self) -> Result<()> {
        Self::check_keys(&self.document)?;
        let metrics = self.document.table("metric")?;
        let keys = point::keys_of_points(&self.document)?;
        for (name, metric) in &self.metric {
            metric.validate(&metrics.table(name)?)?;
            let is_unknown = |key: &&String| !keys.contains(key) && !key.starts_with("env.");
            if let Some(key) = metric.same_across.iter().find(is_unknown) {
                let place = metrics.locate(&[name, "same_across", key]);
                return Err(Error::unknown("key of a sweep", key, &keys).at(place));
            }
        }
        let refuse = |key, message: &str, hint: &str| {
            Err(Error::new(message).at(self.document.locate(&[key])).hint(hint))
        };
        if self.restart.is_some() && self.checkpoint.is_none() {
            let message = "`restart` is used once `checkpoint` exists, and the job has none";
            return refuse("restart", message, "name the file that the program saves its state in");
        }
        if self.pack != Pack::No && self.checkpoint.is_some() {
            let message = "packed runs cannot go on from a checkpoint";
            return refuse("pack", message, "leave `pack` out");
        }
        // Each case may bring its own goal, and is validated with it.
        if !self.document.has("cases") {
            self.validate_goal()?;
        }
        if self.pack == Pack::SideBySide && !matches!(self.bind, Bind::Auto | Bind::None) {
            let message = "sortie chooses the cores and GPUs of runs that go side by side";
            return refuse("bind", message, "leave `bind` out");
        }
        for (key, command) in [("command", &self.command), ("restart", &self.restart)] {
            let validated = command.iter().try_for_each(CommandLine::validate);
            validated.map_err(|error| error.at(self.document.locate(&[key])))?;
        }
        Ok(())
    }

    /// Refuses an `until` that no run could meet.
    pub fn validate_goal(&self) -> Result<()> {
        let Some(name) = &self.until else { return Ok(()) };
        let error = match self.metric.get(name) {
            None if self.metric.is_empty() => {
                error!("`until` names `{name}`, and the job has no metric").hint(format!(
                    r"add one, as in `metric.{name} = {{ pattern = 'step (\d+)', min = 1000 }}`"
                ))
            }
            None => Error::unknown("metric", name, self.metric.keys()),
            Some(metric) if !metric.has_expectation() => {
                error!("`until` needs a goal, and the metric `{name}` has no expectation")
                    .hint("give it `min`, `max` or `expect`")
            }
            Some(metric) if metric.take == super::Take::All => {
                error!("`until` needs one value, and the metric `{name}` takes them all")
                    .hint("leave its `take` out, and list the values in a second metric")
            }
            _ if self.checkpoint.is_none() => {
                Error::new("`until` goes on from `checkpoint`, and the job has none")
                    .hint("name the file that the program saves its state in")
            }
            _ => return Ok(()),
        };
        Err(error.at(self.document.locate(&["until"])))
    }
}
