//! The doctor's job: starts each probe in turn, and stops one that hangs.

use std::path::Path;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use super::judge::ProbeRun;
use super::report::FILE;
use super::{DoctorReport, Probe, ProbeResult, ProbeState, pytorch};
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::host::{self, Command, Environment, files, shell, wait_for};
use crate::modules::loaded_in;
use crate::node::{Backend, Sysfs};
use crate::slurm::variable;

/// How long a launcher gets to end after TERM. TERM stops its ranks too, but KILL leaves them behind.
const GRACE: Duration = Duration::from_secs(15);
/// The files of `data/probes/` that the job needs in its folder.
pub(super) const SCRIPTS: [&str; 3] = ["folders.sh", "world.py", "pytorch.py"];

/// Fills in the report in the run's folder `dir`, after each probe, and returns it.
pub fn try_probes(
    dir: &Path,
    launcher: &[String],
    environment: &Environment,
) -> Result<DoctorReport> {
    let mut report = DoctorReport::read(dir)?;
    let nodes = environment.get(variable::JOB_NODELIST).map_or_else(host::hostname, str::to_owned);
    let launcher_alone = launcher.iter().take_while(|word| !word.ends_with("/sortie"));
    report.facts.insert("launcher".into(), shell::join(launcher_alone));
    for probe in report.awaited() {
        let line = match (probe, report.missing_prerequisite(probe)) {
            (_, Some(line)) => line,
            (Probe::Job, _) => {
                ProbeResult::new(probe, ProbeState::Passed, format!("ran on {nodes}"))
            }
            // The job's script has checked that they loaded.
            (Probe::Modules, _) => super::judge::modules(&loaded_in(environment)),
            _ => {
                console::step("Trying", probe.as_str());
                launch(probe, &report, dir, launcher, environment)
                    .unwrap_or_else(|error| ProbeResult::of_error(probe, &error))
            }
        };
        report.set(line);
        files::write_json(&dir.join(FILE), &report)?;
    }
    Ok(report)
}

fn launch(
    probe: Probe,
    report: &DoctorReport,
    dir: &Path,
    launcher: &[String],
    environment: &Environment,
) -> Result<ProbeResult> {
    if probe == Probe::Mpi4py && environment.which("python3").is_none() {
        return Ok(ProbeResult::new(probe, ProbeState::NotTried, "the node has no python3"));
    }
    let launcher = match probe {
        Probe::Pytorch => pytorch::with_framework(launcher, &host::own_program()?),
        _ => pytorch::without_framework(launcher),
    };
    let words = [launcher, command(probe, report, dir)?].concat();
    let (program, arguments) = words.split_first().ok_or(Error::new("there is no command"))?;
    let log = dir.join(format!("{probe}.log"));
    let file = fs_err::File::create(&log)?.into_file();
    let mut command = Command::new(program, environment).args(arguments);
    if matches!(probe, Probe::Nccl | Probe::Pytorch) {
        command = command.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_SUBSYS", "INIT,NET");
    }
    let mut child = command.stderr(file.try_clone()?).stdout(file).spawn()?;
    let status = wait_for(&mut child, Duration::from_secs(report.time_for(probe).seconds()))?;
    for signal in [Signal::TERM, Signal::KILL] {
        if child.try_wait()?.is_none() {
            kill_process(Pid::from_child(&child), signal).ok_or_log();
            wait_for(&mut child, GRACE)?;
        }
    }
    let output = files::read_bytes(&log, 64 << 20)?;
    let finished = ProbeRun {
        probe,
        report,
        status,
        output: &String::from_utf8_lossy(&output),
        has_fast_network: Sysfs::of(environment).has_fast_network(),
    };
    Ok(ProbeResult { log: Some(log), ..finished.judge() })
}

fn command(probe: Probe, report: &DoctorReport, dir: &Path) -> Result<Vec<String>> {
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let [folders, world, pytorch] = SCRIPTS.map(|name| text(&dir.join(name)));
    let mut words = Vec::from_iter(probe.package());
    match probe {
        Probe::Folders => words.extend(["bash".into(), folders, text(&report.store), text(dir)]),
        Probe::Mpi4py => words.extend(["python3".into(), world]),
        Probe::Pytorch => {
            let python = report.python.as_deref().map_or("python3".into(), text);
            let backend =
                if report.request.gpus_per_rank > 0 { report.backend } else { Backend::Cpu };
            words.extend([python, pytorch, backend.to_string()]);
        }
        Probe::Placement => {
            words.extend([text(&host::own_program()?), "where".into(), "--raw".into()]);
            words.extend((report.request.gpus_per_rank == 0).then(|| "--no-gpus".into()));
        }
        Probe::Nccl if report.backend == Backend::Hip => words.push("librccl.so.1".into()),
        Probe::Nccl => words.push("libnccl.so.2".into()),
        _ => {}
    }
    Ok(words)
}
