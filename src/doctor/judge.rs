//! Turns what a probe's ranks printed into its line of the report.

use indexmap::{IndexMap, IndexSet};
use regex::Regex;

use super::{DoctorReport, Probe, ProbeResult, ProbeState};
use crate::diagnostic::text::count;
use crate::node::Backend;
use crate::place::{PlacementVerdict, Survey};
use crate::slurm::SRUN;

/// What NCCL calls plain TCP, and libfabric's providers that are no better.
const SLOW_NETWORKS: [&str; 4] = ["socket", "sockets", "tcp", "udp"];

/// A probe that has been launched, with its exit status and output.
pub struct ProbeRun<'a> {
    pub probe: Probe,
    pub report: &'a DoctorReport,
    /// The exit status, or `None` when the probe hung and was stopped.
    pub status: Option<i32>,
    pub output: &'a str,
    pub has_fast_network: bool,
}

/// One line that a rank printed, as `data/probes/probe.h` describes it.
type RankLine<'a> = IndexMap<&'a str, &'a str>;

pub fn modules(loaded: &[String]) -> ProbeResult {
    match loaded {
        [] => ProbeResult::new(Probe::Modules, ProbeState::NotTried, "none is loaded or asked for"),
        _ => ProbeResult::new(Probe::Modules, ProbeState::Passed, loaded.join(" ")),
    }
}

impl<'a> ProbeRun<'a> {
    pub fn judge(&self) -> ProbeResult {
        let mut line = self.verdict();
        for key in ["latency_us", "bandwidth_gb_s"] {
            let number = self.first(key).and_then(|text| text.parse::<f64>().ok());
            line.values.extend(number.map(|number| (key.into(), number.into())));
        }
        line.values.extend(self.library().map(|library| ("library".into(), library.into())));
        line
    }

    fn verdict(&self) -> ProbeResult {
        if let Some(line) = self.other_mpi() {
            return line;
        }
        if let Some(why) = self.first("unsuited") {
            return self.failed(why.into()).because(
                "A script that falls back to the CPU would hold these GPUs and not use them, and any \
                 other would stop.",
                "Install the build of PyTorch that is made for these GPUs, or load the centre's.",
            );
        }
        if let Some(error) = self.lines().find(|line| line.contains_key("error")) {
            return self.failed(format!("on {}: {}", host(&error), error["error"]));
        }
        let Some(status) = self.status else { return self.hung() };
        if let Some(why) = self.first("absent") {
            return ProbeResult::new(self.probe, ProbeState::NotTried, why);
        }
        if status != 0 {
            return self.failed(format!("it ended with status {status}"));
        }
        if self.probe == Probe::Placement {
            return self.placement();
        }
        let request = &self.report.request;
        let (done, hosts) = (self.done().count(), self.hosts().len());
        let extent = format!("{} on {}", count(done, "rank"), count(hosts, "node"));
        if done != request.ranks as usize || hosts < request.nodes as usize {
            let wanted = format!("{} on {}", request.ranks, request.nodes);
            return self.failed(format!("{extent} answered, and not {wanted}")).because(
                "The launcher did not start the ranks that the job has.",
                "Check the toolchain's `launcher`.",
            );
        }
        let mut worlds = self.done().filter_map(|line| line.get("ranks")?.parse::<u32>().ok());
        if let Some(size) = worlds.find(|size| *size != request.ranks) {
            return self.failed(format!("{extent} are in worlds of {size}, and not in one")).because(
                "The launcher does not suit this MPI, as under a wrong `--mpi`: each rank would \
                 run the whole problem alone, and exit 0.",
                format!("Set the toolchain's `mpi.pmi` to one of `{SRUN} --mpi=list`: `pmi2` for MPICH, \
                 `pmix` for Open MPI. Take `--mpi` out of its `launcher`."),
            );
        }
        let name = self.first("name").unwrap_or_default();
        match self.probe {
            Probe::Folders => {
                self.passed(format!("the store and the runs are writable from {extent}"))
            }
            Probe::Gpu => self.gpu(&extent),
            Probe::Kokkos => self.kokkos(&extent),
            Probe::Mpi => self.mpi(&extent),
            Probe::GpuMpi => self.passed(format!("the right sum of GPU buffers, over {extent}")),
            Probe::Nccl => self.nccl(&extent),
            Probe::Pytorch => self.pytorch(&extent),
            Probe::Mpi4py => {
                let library = self.library().unwrap_or_default();
                self.passed(format!("{name} on {}: one world of {extent}", brief(&library)))
            }
            _ => self.passed(format!("the right answer from {extent}")),
        }
    }

    fn lines(&self) -> impl Iterator<Item = RankLine<'a>> + use<'a> {
        let lines = self.output.lines().filter_map(|line| line.split_once("probe|"));
        lines.map(|(_, fields)| fields.split('|').filter_map(|own| own.split_once('=')).collect())
    }

    fn done(&self) -> impl Iterator<Item = RankLine<'a>> + use<'a> {
        self.lines().filter(|line| line.contains_key("done"))
    }

    fn first(&self, key: &str) -> Option<&'a str> {
        self.lines().find_map(|line| line.get(key).copied())
    }

    fn hosts(&self) -> IndexSet<&'a str> {
        self.done().map(|line| host(&line)).collect()
    }

    fn library(&self) -> Option<String> {
        Some(self.first("library")?.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    fn passed(&self, detail: String) -> ProbeResult {
        ProbeResult::new(self.probe, ProbeState::Passed, detail)
    }

    fn failed(&self, detail: String) -> ProbeResult {
        ProbeResult::new(self.probe, ProbeState::Failed, detail)
    }

    fn hung(&self) -> ProbeResult {
        let (done, request) = (self.done().count(), &self.report.request);
        let time_limit = self.report.time_for(self.probe);
        let mut line = self.failed(format!(
            "it hung, and was stopped after {time_limit}; {done} of {} had finished",
            count(request.ranks, "rank")
        ));
        line.fix = Some(
            "If the nodes are only slow, raise `--probe-time`. Otherwise send the log to the \
             centre: a rank that never starts, or a network that drops messages, looks like this."
                .into(),
        );
        line
    }

    /// Reports an mpi4py that uses another MPI. That explains any other failure, so it is checked first.
    fn other_mpi(&self) -> Option<ProbeResult> {
        let own = self.library().filter(|_| self.probe == Probe::Mpi4py)?;
        let compilers = self.report.line(Probe::Mpi)?.values.get("library")?.as_str()?;
        let alike_in_brief = brief(&own) == brief(compilers);
        let shown = |library| if alike_in_brief { library } else { brief(library) };
        (own != compilers).then(|| {
            let detail = format!("it has {}, and the compilers {}", shown(&own), shown(compilers));
            self.failed(detail).because(
                "mpi4py comes from another MPI than the toolchain's, so it cannot share a process \
                 or a launcher with what the toolchain builds.",
                "Load the Python module that goes with this MPI or, with the toolchain loaded, run \
                 `pip install --force-reinstall --no-cache-dir --no-binary mpi4py mpi4py`.",
            )
        })
    }

    fn placement(&self) -> ProbeResult {
        let survey = match Survey::read(self.output.as_bytes()) {
            Ok(survey) => survey,
            Err(error) => return ProbeResult::of_error(self.probe, &error),
        };
        let worst = survey.findings.iter().max_by_key(|finding| finding.severity);
        match (survey.verdict, worst) {
            (PlacementVerdict::Fine, _) => {
                let gpus =
                    if self.report.request.gpus_per_rank > 0 { ", near its GPU" } else { "" };
                let ranks = count(survey.ranks_reported, "rank");
                self.passed(format!("each of {ranks} has cores of its own{gpus}"))
            }
            (PlacementVerdict::Faulty, Some(found)) => {
                ProbeResult { fix: Some(found.fix.clone()), ..self.failed(found.message.clone()) }
            }
            _ => {
                let why =
                    survey.unknown.first().map_or("some ranks did not report", String::as_str);
                ProbeResult::new(
                    self.probe,
                    ProbeState::NotTried,
                    format!("it cannot be judged: {why}"),
                )
            }
        }
    }

    fn gpu(&self, extent: &str) -> ProbeResult {
        let names: IndexSet<&str> =
            self.done().filter_map(|line| line.get("name").copied()).collect();
        let right = format!("{}: the right answer from {extent}", Vec::from_iter(names).join(", "));
        if self.first("device").is_none_or(str::is_empty) {
            return self.passed(format!("{right}; whether on distinct devices is unknown"));
        }
        let mut all = 0;
        for name in self.hosts() {
            let on_host = self.done().filter(|line| host(line) == name);
            let used: Vec<&str> = on_host.filter_map(|line| line.get("device").copied()).collect();
            let distinct = used.iter().collect::<IndexSet<_>>().len();
            if distinct < used.len().min(self.report.request.gpus_per_node as usize) {
                let (ranks, devices) = (count(used.len(), "rank"), count(distinct, "device"));
                return self.failed(format!("{ranks} on {name} use {devices}")).because(
                    "Ranks share a GPU while another of the job's idles.",
                    "Look for a module or a variable that sets CUDA_, HIP_ or ROCR_VISIBLE_DEVICES; \
                     `srun sortie bind -- sortie where` shows what each rank sees.",
                );
            }
            all += distinct;
        }
        self.passed(format!("{right}, on {}", count(all, "distinct device")))
    }

    fn kokkos(&self, extent: &str) -> ProbeResult {
        let space = self.first("name").unwrap_or_default();
        if self.report.backend != Backend::Cpu && self.first("on_host") == Some("1") {
            return self.failed(format!("its kernels run on the CPU, through {space}")).because(
                format!("This Kokkos was built without {}.", self.report.backend),
                "Check the `options` or the `prefix` of its package.",
            );
        }
        self.passed(format!("{space}: the right answer from {extent}"))
    }

    fn mpi(&self, extent: &str) -> ProbeResult {
        let library = self.library().unwrap_or_default();
        let route = if self.hosts().len() > 1 { "between nodes" } else { "within the node" };
        let figures = self.first("latency_us").zip(self.first("bandwidth_gb_s"));
        let figures =
            figures.map(|(latency, rate)| format!("; {latency} us and {rate} GB/s {route}"));
        let figures = figures.unwrap_or_default();
        self.passed(format!("{}: one world of {extent}{figures}", brief(&library)))
    }

    fn pytorch(&self, extent: &str) -> ProbeResult {
        let backend = self.first("backend").unwrap_or("an unknown backend");
        let lead = format!("{} with {backend}", self.library().unwrap_or_default());
        if backend == "gloo" {
            return self.passed(format!("{lead}, on CPUs: the right sum over {extent}"));
        }
        let parts = [self.gpu(extent), self.nccl("them")];
        match parts.iter().find(|part| part.state == ProbeState::Failed) {
            Some(failed) => failed.clone(),
            None => self.passed(format!("{lead}, on {}; {}", parts[0].detail, parts[1].detail)),
        }
    }

    fn nccl(&self, extent: &str) -> ProbeResult {
        let right = format!("the right sum over {extent}");
        if self.hosts().len() < 2 {
            return self.passed(format!("{right}, so with no network"));
        }
        let all = |pattern: &str| -> IndexSet<&str> {
            let found = Regex::new(pattern).into_iter().flat_map(|pattern| {
                pattern.captures_iter(self.output).filter_map(|it| it.get(1)).collect::<Vec<_>>()
            });
            found.map(|found| found.as_str().trim()).collect()
        };
        let (networks, providers) =
            (all("NCCL INFO Using network (.+)"), all(r"Selected [Pp]rovider is (\w+)"));
        let is_slow = (networks.iter().chain(&providers))
            .any(|name| SLOW_NETWORKS.iter().any(|slow| slow.eq_ignore_ascii_case(name)));
        let names = Vec::from_iter(networks.into_iter().chain(providers)).join(", ");
        match (is_slow, self.has_fast_network) {
            _ if names.is_empty() => self.passed(format!("{right}; its network is unknown")),
            (false, _) => self.passed(format!("{right}, through the fast network ({names})")),
            (true, false) => {
                self.passed(format!("{right}, through TCP; the node has nothing faster"))
            }
            (true, true) => self.failed(format!("{right}, but through TCP ({names})")).because(
                "The library did not take the node's fast network, so it is many times slower.",
                format!(
                    "Load the centre's network plugin, such as aws-ofi-nccl or aws-ofi-rccl, through {}.",
                    match self.probe {
                        Probe::Pytorch => "`modules` in the recipe's `[defaults]`",
                        _ => "the toolchain's `provides.nccl.modules`",
                    }
                ),
            ),
        }
    }
}

fn host<'a>(line: &RankLine<'a>) -> &'a str {
    line.get("host").copied().unwrap_or_default()
}

/// Cuts off the details of the build, which Open MPI prints after its version.
fn brief(library: &str) -> &str {
    library.split(',').next().unwrap_or(library)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shape::{Request, TimeLimit};

    /// Two ranks with a GPU each, on each of two nodes. `fields` get the rank's number.
    fn judged(probe: Probe, fields: impl Fn(u32) -> String, rest: &str) -> (ProbeState, String) {
        let report = DoctorReport {
            corrections: String::new(),
            python: None,
            facts: IndexMap::new(),
            probes: Vec::new(),
            backend: Backend::Cuda,
            request: Request { nodes: 2, ranks: 4, gpus_per_node: 2, ..Request::default() },
            store: "/store".into(),
            time_limit: TimeLimit::from_seconds(60),
        };
        let ranks = (0..4).map(|rank| format!("probe|host=n{}|{}\n", rank / 2, fields(rank)));
        let output = &(ranks.collect::<String>() + rest);
        let line =
            ProbeRun { probe, report: &report, status: Some(0), output, has_fast_network: true }
                .judge();
        (line.state, line.detail)
    }

    #[test]
    fn right_answers_from_one_device_do_not_pass() {
        let on = |devices| move |rank| format!("done=1|name=A100|device=0000:0{}", rank % devices);
        assert_eq!(
            judged(Probe::Gpu, on(1), ""),
            (ProbeState::Failed, "2 ranks on n0 use 1 device".into())
        );
        let (state, detail) = judged(Probe::Gpu, on(2), "");
        assert!(state == ProbeState::Passed && detail.ends_with("4 distinct devices"), "{detail}");
    }

    #[test]
    fn status_0_is_not_enough() {
        let one_is_silent = |rank| if rank == 3 { String::new() } else { "done=1".into() };
        assert_eq!(judged(Probe::Cpu, one_is_silent, "").0, ProbeState::Failed);
        assert_eq!(
            judged(Probe::Cpu, |_| "done=1".into(), "probe|error=wrong").0,
            ProbeState::Failed
        );
        assert_eq!(
            judged(Probe::Kokkos, |_| "done=1|name=Serial|on_host=1".into(), "").0,
            ProbeState::Failed
        );
    }

    #[test]
    fn pytorch_needs_distinct_devices_and_the_fast_network() {
        let with = |devices: u32, network: &str| {
            let line =
                |rank| format!("done=1|ranks=4|name=A100|device={}|backend=nccl", rank % devices);
            let log = format!("probe|library=PyTorch 2.9\nNCCL INFO Using network {network}\n");
            judged(Probe::Pytorch, line, &log)
        };
        let (state, detail) = with(2, "IB");
        assert!(
            state == ProbeState::Passed && detail.starts_with("PyTorch 2.9 with nccl, on A100")
        );
        assert_eq!(with(1, "IB"), (ProbeState::Failed, "2 ranks on n0 use 1 device".into()));
        assert_eq!(with(2, "Socket").0, ProbeState::Failed);
    }

    #[test]
    fn nccl_must_take_the_fast_network() {
        let with = |log: &str| judged(Probe::Nccl, |_| "done=1|ranks=4".into(), log);
        let plugin = "n0:1:2 [0] NCCL INFO Using network AWS Libfabric\n";
        let (state, detail) =
            with(&format!("NCCL INFO NET/OFI Selected provider is cxi, fabric\n{plugin}"));
        assert!(
            state == ProbeState::Passed && detail.ends_with("(AWS Libfabric, cxi)"),
            "{detail}"
        );
        assert_eq!(
            with(&format!("NCCL INFO NET/OFI Selected Provider is tcp\n{plugin}")).0,
            ProbeState::Failed
        );
        assert_eq!(with("n0:1:2 [0] NCCL INFO Using network Socket\n").0, ProbeState::Failed);
    }
}
