//! One short job on each type of node, which reports the node's layout.

use std::path::Path;
use std::time::Instant;

use toml::{Table, toml};

use super::{Layout, LearntCluster};
use crate::build::Store;
use crate::diagnostic::text::count;
use crate::diagnostic::{Result, console};
use crate::execute::{self, Follower, Interrupt};
use crate::host::{Document, Environment, Word, files};
use crate::recipe::Recipe;
use crate::record::{Run, RunState};
use crate::run::{RunOptions, Workspace};
use crate::shape::{Shape, TimeLimit};
use crate::site::{Config, NodeType, Site};
use crate::slurm::variable;

const PREFIX: &str = "learn-";
const REPORT: &str = "layout.json";

/// Where and how the jobs of `site learn` are submitted.
pub struct Visits<'a> {
    pub site: Site,
    pub config: Config,
    pub environment: &'a Environment,
    pub folder: &'a Path,
    /// The account, and whatever else each job needs.
    pub shape: Shape,
    /// Jobs that have not ended by then are cancelled.
    pub timeout: TimeLimit,
}

impl LearntCluster {
    /// Runs a job on each type of node. A type that cannot be visited stays as Slurm describes it.
    pub fn visit_nodes(&mut self, visits: Visits) -> Result<()> {
        let Visits { site, config, environment, folder, shape, timeout } = visits;
        // An allocation around us holds one type of node at best.
        let environment = environment.without(|name| name == variable::JOB_ID);
        let sortie = Store::new(config.store_dir(&site.name))?.frozen_sortie(false)?;
        let root = Recipe::project_of(folder);
        let recipe = Recipe::new(root, self.recipe(&sortie)?)?;
        let workspace = Workspace::new(recipe, site, config, &environment, folder);
        let interrupt = Interrupt::catch()?;
        let mut runs = self.submit(&workspace, &shape)?;
        if runs.is_empty() {
            return Ok(());
        }
        let jobs = count(runs.len(), "job");
        let message = format!("up to {timeout} for {jobs}; Ctrl-C goes on without them");
        console::step("Waiting", message);
        let end = Instant::now() + std::time::Duration::from_secs(timeout.seconds());
        let mut follower = Follower::default();
        let is_waiting = || Instant::now() < end && !interrupt.is_pressed();
        while follower.next(&mut runs, &environment).is_some() && is_waiting() {}
        let late: Vec<&Run> = runs.iter().filter(|run| run.state().is_active()).collect();
        if let Err(error) = execute::cancel(&late, &environment) {
            console::warn(&error.hint("`sortie status` lists the jobs that are left"));
        }
        for run in &runs {
            let seen = match (run.state(), &run.record.outcome.reason) {
                (RunState::Passed, _) => {
                    files::read_json(&run.dir.join(REPORT)).map_err(|it| it.to_string())
                }
                (state, _) if state.is_active() => Err("its job had not run in time".into()),
                (state, reason) => {
                    Err(format!("run {} {state}: {}", run.id(), reason.as_deref().unwrap_or("?")))
                }
            };
            self.note(&run.record.job, seen);
        }
        Ok(())
    }

    /// One refusal does not keep the jobs after it out of the queue.
    fn submit(&mut self, workspace: &Workspace, shape: &Shape) -> Result<Vec<Run>> {
        let options = |jobs: &[String]| RunOptions::of(jobs.to_vec(), shape.clone());
        let mut jobs = workspace.job_names()?;
        jobs.retain(|job| {
            let planned = workspace.plan(&options(std::slice::from_ref(job)));
            planned.map_err(|error| self.note(job, Err(error.message().into()))).is_ok()
        });
        let mut runs = Vec::new();
        while !jobs.is_empty() {
            let (started, refusal) =
                workspace.start(&options(&jobs)).unwrap_or_else(|error| (Vec::new(), Some(error)));
            jobs.drain(..started.len());
            runs.extend(started);
            if let Some(error) = refusal {
                let last_line = error.quoted().and_then(|output| output.lines().last());
                self.note(&jobs.remove(0), Err(last_line.unwrap_or(error.message()).into()));
            }
        }
        Ok(runs)
    }

    fn note(&mut self, job: &str, seen: Result<Layout, String>) {
        let name = job.strip_prefix(PREFIX).unwrap_or(job);
        if let Err(why) = &seen {
            console::warn(&error!("the layout of the {name} nodes is unknown: {why}"));
        }
        if let Some(node) = self.nodes.get_mut(name) {
            node.seen = seen;
        }
    }

    fn recipe(&self, sortie: &Path) -> Result<Document> {
        let sortie = Word::escape(&sortie.to_string_lossy());
        let job = |name: &String| {
            let mut job = self.job_keys(name)?;
            let command = [&sortie, "site", "learn", "--this-node", REPORT];
            job.insert("command".into(), command.to_vec().into());
            Some((format!("{PREFIX}{name}"), toml::Value::from(job)))
        };
        let jobs: Table = self.nodes.keys().filter_map(job).collect();
        let recipe = toml! {
            name = "sortie"
            job = (jobs)
            defaults = { ranks = 1, cores_per_rank = 1, time = "2m", launch = false }
        };
        Document::parse("the jobs of `site learn`", &recipe.to_string())
    }

    /// The keys of the cheapest job that lands on the node type `name`.
    fn job_keys(&self, name: &str) -> Option<Table> {
        let node = &self.nodes[name].known;
        let partitions = self.partitions.iter().map(|queue| &queue.partition);
        let partition = (partitions.filter(|own| own.nodes.iter().any(|own| own == name)))
            .filter(|own| own.partition.as_ref() == Some(&own.name))
            .min_by_key(|own| {
                (own.by_request && !own.preemptible, own.gives_whole_nodes(1), own.nodes.len())
            })?;
        let mut keys = Table::new();
        let mut set = |key: &str, value: toml::Value| keys.insert(key.into(), value);
        set("partition", partition.name.as_str().into());
        set("gpus_per_rank", node.gpus.min(1).into());
        partition.qos.as_deref().map(|qos| set("qos", qos.into()));
        node.gres.as_deref().map(|gres| set("gpu", gres.into()));
        let is_rival =
            |other: &NodeType| node.gpus == 0 || node.gres.is_none() || other.gres == node.gres;
        let mut others = partition.nodes.iter().filter(|other| *other != name);
        if others.any(|other| is_rival(&self.nodes[other].known)) {
            set("sbatch", vec![format!("--nodelist={}", node.name)].into());
        }
        Some(keys)
    }
}
