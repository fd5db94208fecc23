//! Figures of use, in words.

use super::{EnergySource, Usage};
use crate::diagnostic::text::count;

/// Three digits at most, such as `0.25`, `41.7` or `312`.
pub fn brief(value: f64) -> String {
    let scale = 10f64.powi((2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) as i32);
    ((value * scale).round() / scale).to_string()
}

/// A share that is not quite nothing is not shown as 0%.
pub fn percent(value: f64) -> String {
    if value > 0.0 && value < 0.5 { "<1%".into() } else { format!("{value:.0}%") }
}

/// In the units of `--memory`, such as `312M` or `1.25G`.
pub fn bytes(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mebibytes @ ..1024.0 => format!("{}M", mebibytes.ceil()),
        mebibytes => format!("{}G", brief(mebibytes / 1024.0)),
    }
}

/// Such as `412 J`, `7.2 kJ` or `1.5 kWh`.
pub fn energy(joules: f64) -> String {
    match joules {
        ..1e3 => format!("{} J", brief(joules)),
        ..3.6e5 => format!("{} kJ", brief(joules / 1e3)),
        _ => format!("{} kWh", brief(joules / 3.6e6)),
    }
}

impl Usage {
    /// Such as "87% of 8 cores".
    pub fn cpu_label(&self) -> Option<String> {
        Some(format!("{} of {}", percent(self.cpu_percent?), count(self.cores?, "core")))
    }

    /// Such as "1.2G of 4G".
    pub fn memory_label(&self) -> Option<String> {
        let limit = self.memory_limit.map(|limit| format!(" of {}", bytes(limit)));
        Some(bytes(self.peak_memory?) + &limit.unwrap_or_default())
    }

    /// Such as "8 GPUs 87% busy".
    pub fn gpu_label(&self) -> Option<String> {
        let all = count(Some(self.gpus.len()).filter(|all| *all > 0)?, "GPU");
        Some(match self.gpu_percent() {
            None => format!("{all}, whose use is unknown"),
            Some((busy, known)) if known == self.gpus.len() => {
                format!("{all} {} busy", percent(busy))
            }
            Some((busy, known)) => {
                format!("{known} of {all} {} busy, the rest unknown", percent(busy))
            }
        })
    }

    /// Such as "1.5 kWh in the GPUs".
    pub fn energy_label(&self) -> Option<String> {
        let place = match self.energy_of {
            Some(EnergySource::Gpus) => " in the GPUs",
            Some(EnergySource::Nodes) | None => "",
        };
        Some(energy(self.energy_joules?) + place)
    }

    /// What the figures lack, such as "1 of 2 nodes sampled".
    pub fn gap_label(&self) -> Option<String> {
        let nodes = self.sampled_nodes.zip(self.nodes).filter(|(some, all)| some < all);
        let nodes =
            nodes.map(|(sampled, all)| format!("{sampled} of {} sampled", count(all, "node")));
        Some(Vec::from_iter(nodes.into_iter().chain(self.caveats.clone())).join("; "))
            .filter(|it| !it.is_empty())
    }

    /// What is known, for the line that ends a run.
    pub fn labels(&self) -> impl Iterator<Item = String> {
        let place = if self.nodes > Some(1) { " on the fullest node" } else { "" };
        let memory = self.memory_label().map(|label| format!("{label} memory{place}"));
        [self.cpu_label(), memory, self.gpu_label(), self.energy_label(), self.gap_label()]
            .into_iter()
            .flatten()
    }
}
