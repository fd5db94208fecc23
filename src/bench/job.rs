//! The benchmark as a recipe, with a point for each model of GPU.

use std::path::Path;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::device::DeviceType;
use super::rows::{ROWS, Row};
use super::worker::WorkerTask;
use crate::build::Store;
use crate::diagnostic::{Error, Result};
use crate::host::{Command, Document, Environment, Word, own_program};
use crate::node::GpuModel;
use crate::recipe::Recipe;
use crate::record::Record;
use crate::run::{RunOptions, Workspace};
use crate::shape::{Memory, Request, Shape};
use crate::site::{Config, Site};

const JOB: &str = "bench";
/// The quick benchmark is a job of its own, so that its figures are not compared with real ones.
const QUICK_JOB: &str = "bench-quick";
/// The time limit is many times what the job takes, and short enough for the scheduler to fit it into a gap.
const TIME: &str = "10m";
/// The memory for the transfers' buffers and the driver.
const HOST_MEMORY: Memory = Memory::from_mebibytes(4096);

/// What the user and the worker are both told.
#[derive(Debug, Clone, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// The OpenCL device: its number, `gpu`, `cpu`, or a part of its name [default: the first GPU]
    #[arg(long, value_name = "DEVICE")]
    pub device: Option<String>,
    /// Verify every kernel on small sizes; the figures are rough
    #[arg(long)]
    pub quick: bool,
    /// Give up when the driver is silent for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..))]
    pub patience: u32,
}

impl Options {
    fn arguments(&self, task: WorkerTask) -> Vec<String> {
        let mut words = vec![JOB.to_owned(), format!("--worker={task}")];
        words.push(format!("--patience={}", self.patience));
        words.extend(self.device.iter().map(|device| format!("--device={device}")));
        words.extend(self.quick.then(|| "--quick".to_owned()));
        words
    }
}

/// Whether `record` is of a benchmark. Its name does not tell, since a project may have a job of that name.
pub fn is_benchmark(record: &Record) -> bool {
    record.command.get(2) == Some(&format!("--worker={}", WorkerTask::Measure))
}

/// The benchmark's workspace and options. Its runs are kept with those of the project around `folder`.
pub fn prepare<'a>(
    options: &Options,
    mut shape: Shape,
    (site, config): (Site, Config),
    environment: &'a Environment,
    folder: &'a Path,
    dry_run: bool,
) -> Result<(Workspace<'a>, RunOptions)> {
    let is_local = !site.has_slurm();
    let models: indexmap::IndexSet<String> = std::mem::take(&mut shape.gpu).into_iter().collect();
    // With no scheduler to provide a model, it is looked for among this machine's devices.
    let options_for = |model: Option<&String>| Options {
        device: options.device.clone().or(model.filter(|_| is_local).cloned()),
        ..options.clone()
    };
    let points: Vec<Option<&String>> =
        if models.is_empty() { vec![None] } else { models.iter().map(Some).collect() };
    // A toolchain's modules may be what brings OpenCL.
    if is_local && !dry_run && shape.toolchain.is_none() {
        points.iter().try_for_each(|model| find_device(&options_for(*model), environment))?;
    }

    let sortie = Store::new(config.store_dir(&site.name))?.frozen_sortie(dry_run)?;
    let command = |model| {
        let program = sortie.to_string_lossy().into_owned();
        let words = [program].into_iter().chain(options_for(model).arguments(WorkerTask::Measure));
        words.map(|word| Word::escape(&word)).collect::<Vec<_>>()
    };
    let metrics: Map<String, Value> = ROWS.iter().flat_map(Row::metrics).collect();
    let mut job = json!({ "command": command(None), "ranks": 1, "time": TIME, "metric": metrics });
    if !models.is_empty() {
        let case = |model| json!({ "name": model, "gpu": model, "command": command(Some(model)) });
        job["cases"] = models.iter().map(case).collect();
    }
    if is_local {
        // Binding would hide all the GPUs but the first.
        job["bind"] = "none".into();
    }
    let name = if options.quick { QUICK_JOB } else { JOB };
    let root = Recipe::project_of(folder);
    let recipe = |job: &Value| {
        let text = toml::to_string(&json!({ "name": "sortie", "job": { name: job } }));
        let text = text.map_err(|error| Error::new(error.to_string()))?;
        Recipe::new(root, Document::parse("the job of `sortie bench`", &text)?)
    };

    let mut workspace = Workspace::new(recipe(&job)?, site, config, environment, folder);
    workspace.own_flags = Some(shape.clone());
    let run_options = |shape| RunOptions::of(Vec::new(), shape);
    // A GPU and memory are each asked for if the site can give them. The default partition may have no GPUs.
    let gpu =
        Shape { gpus_per_rank: shape.gpus_per_node.is_none().then_some(1), ..Shape::default() };
    // Neither is a reason to leave the user's allocation.
    let is_inside =
        |shape| Some(workspace.plan(&run_options(shape)).ok()?[0].allocation.share().is_some());
    let stays_inside = is_inside(shape.clone()) == Some(true);
    for extra in [gpu, Shape { memory: Some(HOST_MEMORY), ..Shape::default() }] {
        if is_inside(extra.under(&shape)).is_some_and(|inside| inside || !stays_inside) {
            shape = extra.under(&shape);
        }
    }
    let run_options = run_options(shape);
    // The error's place would be in a recipe that the user has never seen.
    let planned = workspace.plan(&run_options).map_err(without_place)?;
    if planned.iter().any(|point| point.target.request.ranks > 1) {
        return Err(Error::new("`bench` measures one device, with one rank")
            .hint("leave out the counts of ranks and nodes; `--gpu A,B` measures several models"));
    }
    if !is_local {
        let mut pairs = models.iter().zip(&planned);
        pairs.try_for_each(|(model, point)| require_model(model, &point.target.request))?;
    }
    // A CPU's figures must not pass for those of a GPU that OpenCL cannot see.
    let has_gpu = planned.iter().any(|point| point.target.request.gpus_per_node > 0);
    if has_gpu && options.device.is_none() {
        job["metric"]["device_type"]["expect"] = DeviceType::Gpu.as_str().into();
        workspace.recipe = recipe(&job)?;
    }
    Ok((workspace, run_options))
}

/// A flag such as `--gpus-per-rank 0` can take the GPU from the job.
fn require_model(model: &str, request: &Request) -> Result<()> {
    let is_other = |other: &String| GpuModel::find(model).is_some_and(|own| own.name != *other);
    if request.gpus_per_node == 0 || request.gpu_models.first().is_some_and(is_other) {
        return Err(error!("the job for `{model}` would not get a GPU of that model")
            .hint("leave out the flags that count GPUs"));
    }
    Ok(())
}

fn without_place(error: Error) -> Error {
    let bare = Error::new(error.message()).quoting(error.quoted().unwrap_or_default());
    error.hints().iter().fold(bare, Error::hint)
}

/// Asks a child process, so that a driver that crashes or hangs takes only that with it.
fn find_device(options: &Options, environment: &Environment) -> Result<()> {
    let child = Command::new(own_program()?, environment);
    let limit = Duration::from_secs(u64::from(options.patience) + 30);
    let output = child.args(options.arguments(WorkerTask::Find)).arg("--json").output(limit)?;
    if output.succeeded() {
        return Ok(());
    }
    let document: Value = serde_json::from_str(&output.stdout).unwrap_or_default();
    Err(serde_json::from_value(document["error"].clone()).unwrap_or_else(|_| {
        error!("the search for OpenCL devices ended with status {}", output.status)
            .quoting(output.stderr)
            .hint("the driver may be broken; see whether `clinfo` works here")
    }))
}
