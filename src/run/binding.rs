//! The binding of one point of a job, on its site.

use std::path::{Path, PathBuf};

use super::PlannedPoint;
use crate::build::Builder;
use crate::diagnostic::{Error, Result, Severity};
use crate::host::Word;
use crate::job::Binding;
use crate::node::Topology;
use crate::recipe::Bind;
use crate::shape::Request;
use crate::site::{self, Site};

#[derive(Default)]
pub struct Bound {
    /// The launcher and what binds, to stand in front of a command.
    pub words: Vec<Word>,
    /// The command that reports the placement.
    pub probe: Option<Vec<Word>>,
    /// Bash that `words` depend on.
    pub lines: String,
    /// The folder of the copy of sortie that the job runs.
    pub holds: Option<PathBuf>,
    pub warnings: Vec<Error>,
}

impl Bound {
    /// With `standalone`, for a script that must do without sortie.
    pub fn of(
        planned: &PlannedPoint,
        launcher: &[Word],
        builder: &Builder,
        standalone: bool,
    ) -> Result<Self> {
        let (job, request, site) = (&planned.job, &planned.target.request, builder.site());
        if !job.launches() && job.placeholders().all(|name| name != "launcher") {
            return Ok(Self::default());
        }
        let version = || site.running_slurm_version().map(|it| (it.year, it.month, it.patch));
        let can_share_gpus = job.bind == Bind::Slurm && version() >= Some((23, 11, 4));
        let binding = Binding {
            bind: &job.bind,
            request,
            node: node_of(site, request),
            launcher,
            can_share_gpus,
        };
        let placed = |error: Error| error.at(job.document.locate(&["bind"]));
        let findings = binding.judge_lists().map_err(placed)?.into_iter();
        let mut warnings: Vec<Error> = (findings.filter(|found| found.severity > Severity::Note))
            .map(|found| {
                placed(Error::new(found.message).hint(r#"`bind = "auto"` computes the lists"#))
            })
            .collect();
        if standalone {
            let fixed = binding.fixed(&site.binding)?;
            warnings.extend(fixed.shortcoming.map(|why| {
                Error::new(why).hint("`sortie run` and `sortie bind` place the ranks on any node")
            }));
            return Ok(Self {
                words: fixed.words,
                lines: fixed.lines,
                warnings,
                ..Self::default()
            });
        }
        // The checks before the submission judge the lists of a run.
        let sortie = builder.store().frozen_sortie(builder.is_dry_run())?;
        Ok(Self {
            words: binding.through(&sortie, site_for_ranks(site)),
            probe: binding.probe(&sortie).filter(|_| job.launches()),
            lines: String::new(),
            holds: sortie.parent().map(Path::to_owned),
            warnings: Vec::new(),
        })
    }
}

/// The layout of the job's nodes, if all that it can land on have the same.
fn node_of(site: &Site, request: &Request) -> Option<Topology> {
    let mut layouts = site.node_types(request).into_iter().map(|node| node.topology());
    let first = layouts.next()??;
    layouts.all(|other| other.as_ref() == Some(&first)).then_some(first)
}

/// A rank is told the site only where that has policies for it.
fn site_for_ranks(site: &Site) -> Vec<String> {
    let site::BindingPolicy { local_memory, nic_policy, .. } = &site.binding;
    if *local_memory || nic_policy.is_some() { site.flags() } else { Vec::new() }
}
