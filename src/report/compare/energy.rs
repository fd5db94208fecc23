//! The energy of each configuration. That of whole nodes is never set against that of GPUs alone.

use super::timing::{self, ConfigurationTiming, Timing};
use super::{Comparison, Configuration, some_of};
use crate::record::Run;
use crate::usage::{EnergySource, text};

/// For each source: its name in JSON and CSV, and its title.
const SOURCES: [(EnergySource, &str, &str); 2] = [
    (EnergySource::Nodes, "energy_of_nodes", "Energy of the whole nodes"),
    (EnergySource::Gpus, "energy_of_gpus", "Energy of the GPUs alone"),
];

/// An item for each source that any of the runs has.
pub(super) fn compare(configurations: &[Configuration]) -> Vec<Timing<'static>> {
    let of_source = |(source, name, _)| {
        timing::of_cost(configurations, (name, "J"), &|run: &Run| {
            let usage = run.usage().0;
            usage.energy_joules.filter(|_| usage.energy_of == Some(source))
        })
    };
    SOURCES.map(of_source).into_iter().filter(|energy| !energy.measured.is_empty()).collect()
}

impl Comparison<'_> {
    /// Each kind of energy, with its title.
    pub fn titled_energy(&self) -> impl Iterator<Item = (&'static str, &[ConfigurationTiming])> {
        SOURCES.into_iter().filter_map(|(_, name, title)| {
            Some((title, &self.energy.iter().find(|energy| energy.name == name)?.measured[..]))
        })
    }

    /// Says which configurations cannot be compared by their energy, if some have one.
    pub(super) fn notes_on_energy(&self) -> impl Iterator<Item = String> + use<> {
        let mut is_known = vec![self.energy.is_empty(); self.configurations.len()];
        self.energy.iter().flat_map(|it| &it.measured).for_each(|own| is_known[own.at] = true);
        let unknown = self.configurations.iter().zip(is_known);
        let unknown = unknown.filter(|(own, is_known)| !is_known && own.passed().next().is_some());
        let unknown = some_of(unknown.map(|(own, _)| &own.label));
        let apart = "Some runs have the energy of their whole nodes, and others that of their GPUs alone, \
                     so the two are not compared.";
        let apart = (self.energy.len() > 1).then(|| apart.to_owned());
        apart.into_iter().chain(unknown.map(|labels| format!("The energy of {labels} is unknown.")))
    }
}

impl ConfigurationTiming {
    /// The median and the spread, taken as joules.
    pub fn energy_figures(&self) -> [String; 2] {
        let spread = match self.samples.len() {
            1 => "-".into(),
            _ => format!("{} to {}", text::energy(self.lowest), text::energy(self.highest)),
        };
        [text::energy(self.median), spread]
    }
}
