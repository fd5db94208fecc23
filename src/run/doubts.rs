//! Warnings that a job will compute or check less than its recipe seems to say.

use super::compose::Composer;
use super::inputs::Kind;
use super::{Draft, PlannedPoint};
use crate::diagnostic::text::count;
use crate::diagnostic::{Error, Result, console};
use crate::host::glob;
use crate::recipe::near_misses_in;
use crate::record::meets_other_point;

impl Composer<'_> {
    pub(super) fn warn_of_doubts(
        &mut self,
        planned: &[PlannedPoint],
        drafts: &[Draft],
    ) -> Result<()> {
        if self.workspace.recipe.builtin_job.is_some() {
            return Ok(());
        }
        let sweeps = drafts.chunk_by(|a, b| a.record.job == b.record.job);
        let mut jobs = planned.chunk_by(|a, b| a.job.name == b.job.name).zip(sweeps);
        jobs.try_for_each(|(points, batch)| self.warn_of_job(points, batch, planned))
    }

    /// `points` are those of one job, `batch` its runs, and `all` the points of the whole call.
    fn warn_of_job(
        &mut self,
        points: &[PlannedPoint],
        batch: &[Draft],
        all: &[PlannedPoint],
    ) -> Result<()> {
        let mut doubts = idle_comparisons(&points[0], batch, self.order.is_ad_hoc());
        doubts.extend(misspelt_placeholders(&batch[0]));
        doubts.extend(points.iter().zip(batch).find_map(unlaunched_ranks));
        doubts.extend(checkpoint_among_inputs(&points[0], &batch[0]));
        doubts.extend(unused_variables(&points[0]));
        doubts.extend(unvaried_earlier_jobs(&points[0], all));
        doubts.iter().for_each(|doubt| self.warnings.warn_once(doubt));
        let point = &points[0];
        if self.order.stdin.is_some()
            && self.is_named(&point.job, all)
            && self.given_stdin(point, all).is_none()
        {
            console::note(format!(
                "job `{}` does not get the standard input, since the calling script has that too",
                point.job.name
            ));
        }
        let mut lacks = points.iter().filter_map(|point| Some((point, absent_gpus(point)?)));
        match lacks.next().filter(|_| !self.workspace.host().is_batch()) {
            Some((point, lack))
                if point.point.contains_key("gpu") && self.workspace.host().is_allocation() =>
            {
                return Err(Error::new(lack)
                    .hint("leave the allocation, so that each point gets a job of its own"));
            }
            Some((_, lack)) => console::note(lack),
            None => {}
        }
        Ok(())
    }
}

fn idle_comparisons(
    PlannedPoint { job, .. }: &PlannedPoint,
    batch: &[Draft],
    is_ad_hoc: bool,
) -> Vec<Error> {
    let records = Vec::from_iter(batch.iter().map(|draft| &draft.record));
    let names: indexmap::IndexSet<&String> =
        records.iter().flat_map(|it| it.expectations.keys()).collect();
    let warning = |name: &String| {
        let runs = meets_other_point(name, &records);
        let mut alone = runs.iter().filter(|(_, meets)| !meets).map(|(at, _)| records[*at]);
        let (first, others) = (alone.next()?, alone.count());
        let keys = first.expectations[name].same_across.join(" and ");
        let message = match others + 1 == runs.len() {
            true => format!(
                "`{name}` is compared with nothing: no two runs of this call differ in {keys} alone"
            ),
            false => format!(
                "`{name}` is compared with nothing at {}: no other run differs from it in {keys} alone",
                first.point_label()
            ),
        };
        let hint = format!(
            "run at least two values of {keys} in one call, and list in `same_across` each other key in which they differ"
        );
        let place = job.document.locate(&["metric", name, "same_across"]).filter(|_| !is_ad_hoc);
        Some(Error::new(message).at(place).hint(hint))
    };
    names.into_iter().filter_map(warning).collect()
}

/// A program with a lenient parser reads `{var.cells}` as 0, or keeps its default.
fn misspelt_placeholders(draft: &Draft) -> Vec<Error> {
    let templates = draft.inputs.iter().filter_map(|input| match &input.kind {
        Kind::Template(text) => Some((input, text)),
        _ => None,
    });
    let of_one = |(input, text): (&super::inputs::Input, &String)| {
        // Decks have braces of their own, so only a slip in a name with a dot is likely to be one.
        let (written, meant) = near_misses_in(text).find(|(written, _)| written.contains('.'))?;
        let message = format!(
            "`{written}` in the template {} is not a placeholder, so it stays as it is",
            input.from.display()
        );
        Some(Error::new(message).hint(format!("did you mean `{meant}`?")))
    };
    templates.filter_map(of_one).collect()
}

fn checkpoint_among_inputs(
    PlannedPoint { job, .. }: &PlannedPoint,
    draft: &Draft,
) -> Option<Error> {
    let pattern = draft
        .record
        .continuation
        .as_ref()?
        .checkpoint
        .as_ref()
        .filter(|_| job.restart.is_some())?;
    let input =
        draft.inputs.iter().find(|input| glob::is_match(pattern, &input.to.to_string_lossy()))?;
    let message = format!(
        "the input `{}` is a checkpoint, so job `{}` starts with `restart`, and not with `command`",
        input.to.display(),
        job.name
    );
    Some(
        Error::new(message)
            .at(job.document.locate(&["checkpoint"]))
            .hint("leave it out of the inputs, unless that is meant"),
    )
}

/// Runs that differ only in a variable which nothing reads agree whatever they compute.
fn unused_variables(PlannedPoint { job, point, .. }: &PlannedPoint) -> Option<Error> {
    let is_compared = |key: &str| {
        job.metric.values().flat_map(|it| it.same_across.iter()).any(|it| it == key || it == "vars")
    };
    let is_unused = |key: &&String| {
        key.starts_with("vars.") && is_compared(key) && job.placeholders().all(|it| it != *key)
    };
    let key = point
        .keys()
        .find(is_unused)
        .filter(|_| job.templates.is_empty() && job.depends_on.is_empty())?;
    let message = format!(
        "job `{}` does not use `{key}`, so its runs are compared with nothing but their repeats",
        job.name
    );
    Some(
        Error::new(message)
            .hint(format!("write `{{{key}}}` in its command, or in a file under `templates`")),
    )
}

fn unlaunched_ranks(
    (PlannedPoint { job, .. }, Draft { record, .. }): (&PlannedPoint, &Draft),
) -> Option<Error> {
    let is_unlaunched = !job.launches() && job.placeholders().all(|name| name != "launcher");
    let has_mpi = record.libraries.keys().any(|name| name.starts_with("libmpi"));
    (is_unlaunched && has_mpi && record.request.ranks > 1).then(|| {
        Error::new(format!(
            "job `{}` asks for several ranks, but `launch = false` starts its MPI program once",
            job.name
        ))
        .at(job.document.locate(&["launch"]))
        .hint("leave `launch` out, or put `{launcher}` in front of the program")
    })
}

/// `run solve --vary vars.n=64,512` would solve one mesh twice, under two labels.
fn unvaried_earlier_jobs(later: &PlannedPoint, all: &[PlannedPoint]) -> Vec<Error> {
    let of_one = |name: &String| {
        let earlier = all.iter().find(|point| point.job.name == *name)?;
        let is_shared = |key: &&String| {
            key.starts_with("vars.")
                && !earlier.point.contains_key(*key)
                && earlier.job.placeholders().any(|it| it == *key)
        };
        let key = later.point.keys().find(is_shared)?;
        let message = format!(
            "job `{}` varies `{key}`, but job `{name}` before it keeps one value of that",
            later.job.name
        );
        Some(Error::new(message).hint(format!(
            "vary it in both jobs, or name both: `sortie run {name} {}`",
            later.job.name
        )))
    };
    later.job.depends_on.iter().filter_map(of_one).collect()
}

/// Outside a batch job, a run takes the GPUs that there are.
fn absent_gpus(PlannedPoint { job, target, .. }: &PlannedPoint) -> Option<String> {
    let (shape, request) = (&job.shape, &target.request);
    let asked =
        shape.gpus_per_rank.or(shape.gpus_per_node).unwrap_or(u32::from(!shape.gpu.is_empty()));
    let is_asked_model = |own: &String| {
        shape
            .gpu
            .iter()
            .any(|name| crate::node::GpuModel::find(name).is_none_or(|model| model.name == *own))
    };
    let other_model =
        request.gpu_models.first().filter(|own| !shape.gpu.is_empty() && !is_asked_model(own));
    let lack = match (request.gpus_per_node, other_model) {
        _ if asked == 0 => return None,
        (0, _) => "has none here".to_owned(),
        (held, Some(model)) => format!("gets {} of the model {model} here", count(held, "GPU")),
        _ => return None,
    };
    let wanted = if shape.gpu.is_empty() { "a GPU".into() } else { shape.gpu.join(" or ") };
    Some(format!("job `{}` asks for {wanted}, and {lack}", job.name))
}
