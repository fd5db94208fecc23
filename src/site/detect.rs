//! How a cluster is recognised from one of its machines.

use std::path::Path;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::diagnostic::OkOrLog;
use crate::host::{self, Environment};
use crate::slurm::{self, Client, SBATCH, variable};

/// A profile's `[detect]` table. A machine belongs to the cluster if any one key matches.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DetectionRules {
    /// Values of Slurm's `ClusterName`; by default, the profile's name.
    pub cluster_names: Vec<String>,
    /// How the names of its machines begin.
    host_prefixes: Vec<String>,
    /// How the names of its machines end.
    domains: Vec<String>,
    /// Folders that must all exist.
    folders: Vec<String>,
}

/// What is known of the machine that sortie runs on, for matching against `DetectionRules`.
#[derive(Debug, Clone)]
pub struct Machine {
    hostname: String,
    cluster_name: Option<String>,
    /// Slurm is configured, not just installed.
    pub has_slurm: bool,
}

impl Machine {
    /// Reads only files and variables, and starts no process.
    pub fn observe(environment: &Environment) -> Self {
        let cluster_name = slurm::name_on_record(environment);
        let is_configured = || {
            [variable::CONF_SERVER, variable::JOB_ID]
                .iter()
                .any(|name| environment.get(name).is_some())
                || slurm::configuration_file(environment).is_some()
        };
        Self {
            hostname: host::hostname().to_lowercase(),
            has_slurm: environment.which(SBATCH).is_some()
                && (cluster_name.is_some() || is_configured()),
            cluster_name,
        }
    }

    /// Asks the controller for the name that no file gave. A cluster that hands out its settings
    /// through DNS leaves no trace on a login node but the socket that authenticates its users.
    pub fn ask_controller(&mut self, environment: &Environment) {
        const SOCKETS: [&str; 2] = ["/run/munge/munge.socket.2", "/run/slurm/sack.socket"];
        const TIMEOUT: Duration = Duration::from_secs(5);
        if self.cluster_name.is_none()
            && (self.has_slurm || SOCKETS.iter().any(|socket| Path::new(socket).exists()))
            && let Some(settings) = Client::new(environment).settings_within(TIMEOUT).ok_or_log()
        {
            self.cluster_name = settings.get("ClusterName").map(str::to_owned);
            self.has_slurm = true;
        }
    }
}

impl DetectionRules {
    pub fn matches(&self, machine: &Machine) -> bool {
        let is_cluster = |name: &String| {
            machine.cluster_name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name))
        };
        let in_domain = |domain: &String| {
            machine.hostname.ends_with(&format!(".{}", domain.trim_matches('.').to_lowercase()))
        };
        self.cluster_names.iter().any(is_cluster)
            || self.host_prefixes.iter().any(|p| machine.hostname.starts_with(&p.to_lowercase()))
            || self.domains.iter().any(in_domain)
            || (!self.folders.is_empty() && self.folders.iter().all(|f| Path::new(f).is_dir()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::shipped;

    fn recognised(hostname: &str, cluster_name: Option<&str>) -> Vec<&'static str> {
        let cluster_name = cluster_name.map(str::to_owned);
        let machine = Machine { hostname: hostname.into(), cluster_name, has_slurm: true };
        let fits = |file: &&shipped::ShippedFile| {
            let rules = file.document().unwrap().value::<DetectionRules>("detect").unwrap();
            rules.is_some_and(|rules| rules.matches(&machine))
        };
        shipped::files("sites").filter(fits).map(shipped::ShippedFile::name).collect()
    }

    #[test]
    fn each_cluster_is_told_from_its_neighbours() {
        assert_eq!(recognised("nid005001", Some("LUMI")), ["lumi"]);
        assert_eq!(recognised("login5.head.adastra.cines.fr", None), ["adastra"]);
        assert_eq!(recognised("dt-login03", None), ["delta"]);
        assert_eq!(recognised("klone-login01", None), ["klone"]);
        assert_eq!(recognised("tillicum-login02.hyak.uw.edu", None), ["tillicum"]);
        assert!(recognised("gh-login01.delta.ncsa.illinois.edu", Some("delta-gh")).is_empty());
        assert!(recognised("nid005001", Some("perlmutter")).is_empty());
    }
}
