//! What each process of a hung job is doing: its state and, where a tool can tell, its stack.

use std::time::{Duration, Instant};

use super::known::KNOWN;
use super::node::send;
use super::processes::{Process, Processes, Role};
use crate::diagnostic::text::{one_line, shortened};
use crate::host::procfs;
use crate::host::{Command, Environment, secrets};
use crate::job::names;
use crate::slurm::inherited;
use crate::usage::Message;

/// A node's stacks are taken for no longer, since the job is still paid for.
pub const LONGEST_SEARCH: Duration = Duration::from_secs(60);
const LONGEST_CALL: Duration = Duration::from_secs(20);
const MOST_LINES: usize = 400;
/// As JSON, a line of this many characters still fits into one of srun's.
const LONGEST_LINE: usize = 220;

/// Sends every state first, since a tool may take all the time that there is.
pub fn describe(host: &str, processes: &Processes, environment: &Environment) {
    let began = Instant::now();
    // py-spy repeats the command line, which may hold a secret.
    let say = |line: &str| {
        send(&Message::State(host.into(), shortened(&one_line(&secrets::mask(line)), LONGEST_LINE)))
    };
    for (pid, process) in
        processes.all.iter().filter(|(_, it)| !matches!(it.role, Role::Own | Role::Daemon))
    {
        say(&format!("{}: {}", title(*pid, process), state(*pid, process)));
    }
    for (pid, process) in processes.programs() {
        say("");
        say(&format!("The stack of {}:", title(pid, process)));
        let left = LONGEST_SEARCH.saturating_sub(began.elapsed()).min(LONGEST_CALL);
        let text = stack(pid, process, left, environment);
        text.lines()
            .filter(|line| !line.is_empty())
            .take(MOST_LINES)
            .for_each(|it| say(&format!("    {it}")));
    }
    send(&Message::Described(host.into()));
}

/// Such as "rank 3, process 4242 (solver)".
fn title(pid: i32, process: &Process) -> String {
    let variables =
        procfs::environment(pid).filter(|_| process.role == Role::Program).unwrap_or_default();
    // Under `mpiexec`, the number that srun has set is that of the node's daemon.
    // A batch script has that number too, but belongs to no step.
    let of_srun = inherited::is_in_step(&variables).then_some(names::SRUN_RANK);
    let mut names = [names::OPEN_MPI_RANK, names::PMI_RANK].into_iter().chain(of_srun);
    let rank = names.find_map(|name| variables.get(name)?.parse::<u32>().ok());
    let rank = rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
    format!("{rank}process {pid} ({})", process.stat.name)
}

fn state(pid: i32, process: &Process) -> String {
    let state = match process.stat.state {
        'R' => "running",
        'S' => "sleeping",
        'D' => "waiting for a disk or a device",
        'T' | 't' => "stopped",
        'Z' => "ended",
        _ => "idle",
    };
    let call = procfs::read(pid, "wchan").filter(|name| !["", "0"].contains(&name.as_str()));
    let call = call.map(|name| format!(" in the kernel's {name}")).unwrap_or_default();
    let seconds = procfs::seconds(process.stat.own_time);
    format!(
        "{state}{call}, after {seconds:.2} s of CPU time; its parent is {}",
        process.stat.parent
    )
}

/// The stack, or why there is none.
fn stack(pid: i32, process: &Process, limit: Duration, environment: &Environment) -> String {
    if limit.is_zero() {
        return "There was no time left for it.".into();
    }
    // The tools must not fetch symbols from a server, which a compute node may wait for in vain.
    let environment = environment.without(|name| name == "DEBUGINFOD_URLS" || name == "LD_PRELOAD");
    // A module or a Python environment that the job has loaded may bring the tool.
    let of_process = procfs::environment(pid).unwrap_or_default();
    let suits = |starts: &[String]| {
        starts.is_empty() || starts.iter().any(|it| process.stat.name.starts_with(it))
    };
    let mut why = "No tool for stacks is on the PATH, such as gdb, eu-stack or py-spy.".to_owned();
    for tool in KNOWN.stack_tool.iter().filter(|tool| suits(&tool.programs)) {
        let found =
            [&of_process, &environment].into_iter().find_map(|it| it.which(&tool.command[0]));
        let Some(program) = found else { continue };
        let call =
            Command::new(program, &environment).args(&tool.command[1..]).arg(pid.to_string());
        match call.output(limit) {
            Ok(output) if output.stdout.lines().count() > 1 => return output.stdout,
            Ok(output) => why = format!("{} gave none: {}", tool.command[0], output.stderr),
            Err(error) => return error.message().to_owned(),
        }
    }
    why
}
