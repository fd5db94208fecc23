use std::ffi::OsString;
use std::path::PathBuf;

use super::context::print_verbatim;
use super::{Context, Status};
use crate::diagnostic::Result;
use crate::execute;
use crate::host::Command;
use crate::monitor::{self, MonitorRequest};
use crate::rank::{self, RankIdentity};
use crate::run::{copy_project, remove_project, verify};
use crate::sampler;

/// What jobs ask of sortie; their scripts call this
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    #[command(subcommand)]
    step: JobStep,
}

#[derive(clap::Subcommand)]
enum JobStep {
    /// Run in turn the runs that stdin lists
    Queue,
    /// Print the cores and GPUs that this step has on its node
    Offer,
    /// Run one of the runs that go side by side, and print how it ended
    Seat { seat: execute::Seat, run: PathBuf },
    /// Start a step of such a run
    Step {
        seat: execute::Seat,
        launcher: PathBuf,
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    /// Keep a task of such a step on the run's cores and GPUs
    Task {
        seat: execute::Seat,
        #[arg(required = true, last = true)]
        command: Vec<OsString>,
    },
    /// Fail unless the attempt that has just started may go on
    Begin { run: PathBuf },
    /// Fail unless the run's programs and data are those that were submitted
    Verify {
        /// Look only at the data
        #[arg(long)]
        at_end: bool,
        run: PathBuf,
    },
    /// Copy the frozen project into the run's folder
    Project {
        /// Remove the copies that the job has not changed
        #[arg(long)]
        remove: bool,
        run: PathBuf,
    },
    /// Print `short` if the command has ended short of the goal of `until`
    Goal { run: PathBuf },
    /// Requeue an attempt that has left more to do; fail if the jobs after this one must not start
    End { run: PathBuf },
    /// Write the job's output, which comes on stdin, and watch over its files
    Monitor { run: PathBuf },
    /// Wait for the monitor, and print its answer if it has one
    Ask { request: MonitorRequest },
    /// Give this rank its own streams to the monitor, then run the program
    Attach {
        run: PathBuf,
        #[arg(required = true, last = true)]
        command: Vec<OsString>,
    },
    /// Pass a rank's lines on to its launcher whole
    Pace { run: PathBuf },
    /// In the first rank, print a free port. The run's folder tells apart the runs of one job
    Port { run: Option<String> },
    /// Start the ranks of a program without MPI on this machine
    Ranks {
        ranks: u32,
        #[arg(required = true, last = true)]
        command: Vec<OsString>,
    },
    /// Run a person's own script, and record what it launches
    Script {
        run: PathBuf,
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    /// Add up the samples of the run whose topmost process is SCRIPT, until stdin ends
    Collect { script: i32, run: PathBuf },
    /// Print samples of a run's use of this node, until stdin ends
    Sample { assignment: String },
    /// Inside a container, answer the questions on stdin about its files
    Survey,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let environment = &context.environment;
    let is_fine = match args.step {
        JobStep::Queue => execute::supervise(std::io::stdin(), environment),
        JobStep::Offer => print_verbatim(execute::offer(environment).as_bytes()).map(|()| true),
        JobStep::Seat { seat, run } => {
            let ending = seat.supervise(&run, environment);
            print_verbatim(format!("{}\n", ending.as_slurm_state()).as_bytes()).map(|()| true)
        }
        JobStep::Step { seat, launcher, arguments } => {
            Err(seat.start_step(&launcher, &arguments, environment))
        }
        JobStep::Task { seat, command } => Err(seat.start_task(&command, environment)),
        JobStep::Begin { run } => execute::steps::begin(&run, environment),
        JobStep::Verify { at_end, run } => verify(&run, at_end, environment),
        JobStep::Project { remove: false, run } => copy_project(&run, environment),
        JobStep::Project { remove: true, run } => remove_project(&run).map(|()| true),
        JobStep::Goal { run } => match crate::record::Run::open(&run)?.note_goal()? {
            true => super::context::print_verbatim(b"short\n").map(|()| true),
            false => Ok(true),
        },
        JobStep::End { run } => execute::steps::end(&run, environment),
        JobStep::Monitor { run } => monitor::serve(&run, environment).map(|()| true),
        JobStep::Ask { request } => monitor::ask(request, &[], environment)
            .and_then(|answer| print_verbatim(answer.as_bytes()))
            .map(|()| true),
        JobStep::Attach { run, command } => {
            monitor::attach(&run, environment)?;
            Err(Command::new(&command[0], environment).args(&command[1..]).exec())
        }
        JobStep::Pace { run } => monitor::pace(&run).map(|()| true),
        JobStep::Port { .. } if RankIdentity::rank_in(environment) > 0 => Ok(true),
        JobStep::Port { run } => rank::free_port(environment, run.as_deref())
            .and_then(|port| print_verbatim(format!("{port}\n").as_bytes()))
            .map(|()| true),
        JobStep::Ranks { ranks, command } => {
            std::process::exit(rank::start_ranks(ranks, &command, environment)?)
        }
        JobStep::Script { run, arguments } => {
            Err(monitor::script::run(&run, &arguments, environment))
        }
        JobStep::Collect { script, run } => {
            sampler::collect(&run, script, environment).map(|()| true)
        }
        JobStep::Sample { assignment } => sampler::sample(&assignment, environment).map(|()| true),
        JobStep::Survey => {
            crate::container::answer(std::io::stdin().lock(), environment).map(|()| true)
        }
    }?;
    Ok(Status::failed_if(!is_fine))
}
