//! Brings the ranks' observations to one of them, over TCP among the job's own nodes.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::launch::{ParentLauncher, RankIdentity};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{self, Digest, Environment};
use crate::place::{Observation, Survey, SurveyBuilder};
use crate::slurm::{hostlist, variable};

/// These ports are below those that the kernel hands to outgoing connections.
const PORTS: std::ops::Range<u16> = 20000..30000;
/// This many ports are tried in turn, in case one is taken.
const SPARE_PORTS: u16 = 3;
const LONGEST_MESSAGE: usize = 1 << 15;
const MOST_CONNECTIONS: usize = 512;
/// The time limit for one message over one connection.
const TIMEOUT: Duration = Duration::from_secs(2);
const RECEIPT: &[u8] = b"sortie\n";

/// The address at which one rank of a launch collects the messages of the others.
struct Rendezvous {
    /// A digest that only the ranks of this launch know. It starts each message and picks the port.
    token: String,
    /// The collector's node, where other nodes must find it by name.
    host: Option<String>,
}

/// Returns the survey in the rank that collects, and `None` in the others. A rank that cannot deliver its
/// observation passes the line to `undelivered`.
pub fn gather(
    own: Observation,
    environment: &Environment,
    wait: Duration,
    undelivered: impl FnOnce(&str) -> Result<()>,
) -> Result<Option<Survey>> {
    let launch = RankIdentity::of(environment)?;
    let rendezvous = Rendezvous::of(&launch, environment);
    // Slurm's first node need not hold rank 0.
    let on_first_node = match launch.is_srun() {
        true => environment.get(variable::NODEID).is_none_or(|node| node == "0"),
        false => launch.rank == launch.local_rank,
    };
    if on_first_node && launch.local_rank == 0 {
        let mut tally = SurveyBuilder::default();
        tally.add(own)?;
        if launch.ranks > 1 {
            rendezvous.collect(&mut tally, launch.ranks as usize, wait)?;
        }
        return tally.survey().map(Some);
    }
    let line = own.line()?;
    if !rendezvous.deliver(&line, wait) {
        undelivered(&line)?;
    }
    Ok(None)
}

impl Rendezvous {
    fn of(launch: &RankIdentity, environment: &Environment) -> Self {
        let step_variables: &[&str] = match launch.launcher {
            Some(ParentLauncher::Srun) => {
                &[variable::STEP_ID, variable::SRUN_COMM_HOST, variable::SRUN_COMM_PORT]
            }
            _ => &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports", "PMI_PORT"],
        };
        let mut digest = Digest::default();
        digest.add(rustix::process::getuid().as_raw().to_le_bytes());
        digest.add(launch.ranks.to_le_bytes());
        for name in step_variables.iter().chain(&[variable::JOB_ID]) {
            digest.add(environment.get(name).unwrap_or_default());
        }
        let is_one_node = launch.local_ranks == launch.ranks;
        if is_one_node && let Some(daemon) = launch.launcher.and_then(ParentLauncher::daemon) {
            digest.add(daemon.as_raw_nonzero().get().to_le_bytes());
        }
        let list = if launch.is_srun() { variable::STEP_NODELIST } else { variable::JOB_NODELIST };
        let nodes = environment.get(list).filter(|_| !is_one_node);
        let nodes =
            || nodes.and_then(|list| hostlist::expand(list).ok_or_log()).into_iter().flatten();
        // Slurm's names for nodes are not always host names, and then they are not looked up.
        let own = host::hostname();
        let short = |name: &str| name.split('.').next().map(str::to_ascii_lowercase);
        let are_hosts = nodes().any(|node| short(&node) == short(&own));
        Self { token: digest.hex(), host: nodes().next().filter(|_| are_hosts) }
    }

    fn ports(&self) -> impl Iterator<Item = u16> + Clone + use<> {
        let seed = u16::from_str_radix(&self.token[..4], 16).unwrap_or(0);
        let first = PORTS.start + seed % (PORTS.end - PORTS.start);
        first..first + SPARE_PORTS
    }

    /// Takes messages until all have come, or none has for `wait`. Other users can connect too, so
    /// each connection is bounded in size and time and none can hold up the rest.
    fn collect(&self, tally: &mut SurveyBuilder, ranks: usize, wait: Duration) -> Result<()> {
        let address = if self.host.is_some() { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST };
        let bind = |port| TcpListener::bind((address, port)).ok_or_log();
        let Some(listener) = self.ports().find_map(bind) else { return Ok(()) };
        listener.set_nonblocking(true)?;
        let mut open: Vec<(TcpStream, Vec<u8>, Instant)> = Vec::new();
        let mut received = std::collections::HashSet::new();
        let mut last_message = Instant::now();
        while tally.reported() < ranks && last_message.elapsed() < wait {
            let capacity = MOST_CONNECTIONS - open.len();
            let accepted = listener.incoming().map_while(Result::ok).take(capacity);
            let accepted = accepted.filter(|stream| stream.set_nonblocking(true).is_ok());
            open.extend(accepted.map(|stream| (stream, Vec::new(), Instant::now())));
            let mut lines = Vec::new();
            open.retain_mut(|(stream, message, since)| {
                let capacity = (LONGEST_MESSAGE - message.len()) as u64;
                let read = Read::by_ref(stream).take(capacity).read_to_end(message);
                if message.ends_with(b"\n")
                    && let Some(line) = message.strip_prefix(self.token.as_bytes())
                {
                    lines.push(line.to_vec());
                    let _ = stream.write_all(RECEIPT);
                    return false;
                }
                read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
                    && since.elapsed() < TIMEOUT
            });
            if lines.is_empty() {
                std::thread::sleep(Duration::from_millis(2));
            }
            for line in lines {
                // A rank that missed its receipt sends again.
                if received.insert(Digest::default().add(&line).short()) {
                    tally.add_line(&line)?;
                    last_message = Instant::now();
                }
            }
        }
        Ok(())
    }

    fn deliver(&self, line: &str, wait: Duration) -> bool {
        let addresses: Vec<IpAddr> = match &self.host {
            Some(host) => {
                let found = (host.as_str(), 0).to_socket_addrs().ok_or_log();
                found.into_iter().flatten().map(|it| it.ip()).filter(IpAddr::is_ipv4).collect()
            }
            None => vec![Ipv4Addr::LOCALHOST.into()],
        };
        let send = |target: SocketAddr| -> std::io::Result<bool> {
            let mut stream = TcpStream::connect_timeout(&target, TIMEOUT)?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            stream.write_all(format!("{}{line}", self.token).as_bytes())?;
            let mut receipt = [0; RECEIPT.len()];
            stream.read_exact(&mut receipt)?;
            Ok(receipt == RECEIPT)
        };
        let start = Instant::now();
        while start.elapsed() < wait {
            let mut targets =
                self.ports().flat_map(|port| addresses.iter().map(move |ip| (*ip, port).into()));
            if targets.any(|target| send(target).unwrap_or(false)) {
                return true;
            }
            std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(5), TIMEOUT / 8));
        }
        false
    }
}
