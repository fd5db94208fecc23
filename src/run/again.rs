//! Notes what a call gave beside the recipe, and turns that back into options that plan its runs again.

use std::sync::Arc;

use indexmap::IndexSet;

use super::compose::Composer;
use super::{PlannedPoint, RunOptions, Stdin, chain};
use crate::diagnostic::{Error, Result};
use crate::host::secrets::MASK;
use crate::job::names;
use crate::recipe::{Sweep, key_of_flag};
use crate::record::{Call, Run};
use crate::shape::Shape;

impl Composer<'_> {
    /// What the call said of the job of `point`.
    pub(super) fn call(&self, point: &PlannedPoint, planned: &[PlannedPoint]) -> Arc<Call> {
        let (options, is_named) = (self.options, self.is_named(&point.job, planned));
        let Sweep { mut shape, vary, .. } =
            if is_named { options.sweep.clone() } else { chain::of_dependency(&options.sweep) };
        let call = Call {
            root: self.workspace.recipe.root.clone(),
            folder: self.workspace.folder.to_owned(),
            is_named,
            is_command: options.is_ad_hoc(),
            modules: std::mem::take(&mut shape.added_modules),
            shape,
            varied: vary.iter().map(|flag| key_of_flag(flag)).collect(),
            arguments: if is_named { options.arguments.clone() } else { Vec::new() },
            allow: options.allow.iter().map(|rule| rule.as_str().to_owned()).collect(),
            profiler: options.profiler.clone().filter(|_| is_named),
            profiled_ranks: options.profiled_ranks.iter().map(ToString::to_string).collect(),
            has_stdin: self.given_stdin(point, planned).is_some(),
            is_masked: false,
        };
        Arc::new(call.masked())
    }
}

impl RunOptions {
    /// The options that plan just `runs`, which are of one sweep: their job, each at its point and
    /// repeat. The jobs that it depends on are planned too, unless `from` is given their runs.
    ///
    /// The caller sets the recipe's `wants_debug_info` if there is a `profiler`, and plans in the
    /// call's `folder`. The standard input is the copy in the first run's folder.
    pub fn again(runs: &[&Run]) -> Result<Self> {
        let Some(first) = runs.first() else { return Err(Error::new("no run was named")) };
        let (id, hint) = (first.id(), "start the job anew, with `sortie run`");
        let call = first.record.call.as_deref().ok_or_else(|| {
            error!("the record of {id} does not say with which flags it was started").hint(hint)
        })?;
        let mut values = runs.iter().flat_map(|run| run.record.point.values());
        if call.is_masked || values.any(|value| value.to_string().contains(MASK)) {
            return Err(
                error!("{id} was started with a secret, which its record does not keep").hint(hint)
            );
        }
        let flag = |key: &String| {
            let values = runs.iter().filter_map(|run| run.record.point.get(key));
            let values = IndexSet::<_>::from_iter(values.map(ToString::to_string));
            format!("{key}={}", Vec::from_iter(values).join(","))
        };
        let ranks = call.profiled_ranks.iter().map(|it| it.parse().map_err(Error::new));
        Ok(Self {
            jobs: Vec::from_iter((!call.is_command).then(|| first.record.job.clone())),
            arguments: call.arguments.clone(),
            stdin: call.has_stdin.then(|| Stdin::of_file(first.dir.join(names::STDIN))),
            sweep: Sweep {
                shape: Shape { added_modules: call.modules.clone(), ..call.shape.clone() },
                vary: call.varied.iter().map(flag).collect(),
                repeat: runs.iter().map(|run| run.record.repeat).max(),
                only: runs.iter().map(|it| (it.record.point.clone(), it.record.repeat)).collect(),
            },
            allow: call.allow.iter().map(|rule| rule.parse()).collect::<Result<_>>()?,
            profiler: call.profiler.clone(),
            profiled_ranks: ranks.collect::<Result<_>>()?,
            note: first.record.note.clone(),
            ..Self::default()
        })
    }
}
