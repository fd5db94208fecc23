//! Runs the job that tests a package, for the builder that is waiting to use it.

use super::{RunOptions, Workspace, watch};
use crate::build::PackageTest;
use crate::diagnostic::text::slug;
use crate::diagnostic::{Result, console};
use crate::execute::{self, Interrupt, Sink};
use crate::host::Lock;
use crate::recipe::Sweep;
use crate::record::{Run, RunState};
use crate::shape::Shape;

impl Workspace<'_> {
    /// Runs the job of `test`, and returns an error unless it passes.
    pub(super) fn run_package_test(&self, test: &PackageTest) -> Result<()> {
        let node = &test.package.node;
        // The test's own inputs were not kept, and the rerun is compared with a run that came after it.
        if self.rerun.as_ref().is_some_and(|rerun| rerun.top.is_some()) {
            console::note_once(format!("a rerun does not test {} again", node.name));
            return Ok(());
        }
        console::step("Testing", format!("{} with job {}", node.name, test.job));
        self.run_until_passed(test).map_err(|error| error.at(node.document.locate(&["test"])))
    }

    fn run_until_passed(&self, test: &PackageTest) -> Result<()> {
        let (job, package) = (&test.job, &test.package.node.name);
        if self.open_tests.borrow().iter().any(|open| open == job) {
            return Err(error!(
                "the tests of packages need each other in a cycle, through job `{job}`"
            )
            .hint("let each test need only its own package and what that is built on"));
        }
        // Calls that need the same test at the same time must find each other's runs.
        let file = self.runs_folder().join(format!(".lock-{}", slug(job)));
        let lock = Lock::acquire(&file, "another sortie that is starting this test")?;
        let mut runs = self.earlier_runs(test);
        if runs.is_empty() {
            let options = RunOptions::of(vec![job.to_owned()], self.shape_for(test)?);
            self.open_tests.borrow_mut().push(job.to_owned());
            let started = self.start(&options);
            self.open_tests.borrow_mut().pop();
            runs = match started? {
                (runs, None) => runs,
                (_, Some(refusal)) => return Err(refusal),
            };
        }
        drop(lock);
        let (site, environment) = (Some(&self.site), self.environment);
        let is_over = runs.iter().all(|run| !run.state().is_active())
            || watch(&mut runs, &[], site, environment, Sink::Stderr, Interrupt::catch()?)?;
        let failed = runs.iter().find(|run| run.state() != RunState::Passed);
        match failed {
            Some(_) if !is_over => Err(error!("the test of {package} has not ended yet")
                .hint("the same command follows it again, and submits no other")),
            Some(run) => Err(error!("{package} did not pass its test, so it is not used")
                .hint(format!("see `sortie logs {}`", run.id()))),
            None if runs.iter().any(|run| uses(run, test)) => Ok(()),
            None => Err(error!(
                "job `{job}` passed with another build of {package} than the one to be used"
            )
            .hint("give it the toolchain and the GPUs of the jobs that use the package")),
        }
    }

    /// The last runs of the test with this same build. Returns none if they have failed.
    fn earlier_runs(&self, test: &PackageTest) -> Vec<Run> {
        let project = super::runs_of(&self.recipe.root, &self.config, None);
        let mut runs = Vec::from_iter(project.latest_of(&test.job));
        runs.reverse();
        runs.retain(|run| {
            run.record.test_definition.as_ref() == Some(&test.definition)
                && run.record.site == self.site.name
        });
        let sweep = runs.iter().rfind(|run| uses(run, test)).map(|run| run.record.sweep.clone());
        runs.retain(|run| Some(&run.record.sweep) == sweep.as_ref());
        execute::refresh(&mut runs, self.environment);
        let may_pass = runs.iter().any(|run| run.state().is_active())
            || runs
                .iter()
                .all(|run| run.state() == RunState::Passed && run.record.sweep_size == runs.len());
        if may_pass { runs } else { Vec::new() }
    }

    /// Fills in what the test leaves open from the job that needs the package, so that both get one build.
    fn shape_for(&self, test: &PackageTest) -> Result<Shape> {
        let (view, request) = (&test.target.view, &test.target.request);
        let points = view.points(Some(&test.job), &Sweep::default())?;
        let own = points.into_iter().next().map(|(_, job)| job.shape).unwrap_or_default();
        let has_place = own.partition.is_some()
            || !own.gpu.is_empty()
            || own.gpus_per_rank.or(own.gpus_per_node).is_some();
        let mut shape = Shape {
            toolchain: own.toolchain.is_none().then(|| test.target.toolchain.name.clone()),
            account: request.account.clone().filter(|_| own.account.is_none()),
            ..Shape::default()
        };
        if !has_place {
            shape.partition = request.partition.clone().filter(|_| !request.whole_nodes);
            shape.gpus_per_rank = (request.gpus_per_rank == 0).then_some(0);
            shape.gpu.clone_from(&request.gpu_models);
        }
        Ok(shape)
    }
}

fn uses(run: &Run, test: &PackageTest) -> bool {
    run.record.packages.iter().any(|used| used.prefix == test.package.prefix)
}
