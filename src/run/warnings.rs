//! Warnings that a job will compute or check less than its recipe seems to say.

use super::compose::Composer;
use super::inputs::{Input, InputKind};
use super::{Draft, PlannedPoint};
use crate::diagnostic::text::count;
use crate::diagnostic::{Error, Result, console};
use crate::host::glob;
use crate::recipe::{Job, near_misses_in};
use crate::record::meets_other_point;

impl Composer<'_> {
    pub(super) fn warn_of_likely_mistakes(
        &mut self,
        planned: &[PlannedPoint],
        drafts: &[Draft],
    ) -> Result<()> {
        if self.workspace.recipe.builtin_job.is_some() {
            return Ok(());
        }
        let sweeps = drafts.chunk_by(|a, b| a.record.job == b.record.job);
        let mut jobs = planned.chunk_by(|a, b| a.job.name == b.job.name).zip(sweeps);
        jobs.try_for_each(|(points, sweep)| self.warn_of_job(points, sweep, planned))
    }

    /// `points` are those of one job, `sweep` its runs, and `all` the points of the whole call.
    fn warn_of_job(
        &mut self,
        points: &[PlannedPoint],
        sweep: &[Draft],
        all: &[PlannedPoint],
    ) -> Result<()> {
        let first @ PlannedPoint { job, .. } = &points[0];
        let mut warnings = idle_comparisons(first, sweep, self.options.is_ad_hoc());
        warnings.extend(sweep[0].inputs.iter().filter_map(misspelt_placeholder));
        warnings
            .extend(points.iter().zip(sweep).find_map(|(it, run)| unlaunched_ranks(&it.job, run)));
        warnings.extend(checkpoint_among_inputs(job, &sweep[0]));
        warnings.extend(unused_variables(first));
        warnings.extend(points.iter().find_map(super::python::framework::remark_on_single_start));
        warnings
            .extend(job.depends_on.iter().filter_map(|it| unvaried_earlier_job(first, it, all)));
        warnings.iter().for_each(|warning| self.warnings.warn_once(warning));
        let is_offered = self.options.stdin.is_some() && self.is_named(job, all);
        if is_offered && self.given_stdin(first, all).is_none() {
            console::note(format!(
                "job `{}` does not get the standard input, since the calling script has that too",
                job.name
            ));
        }
        if !self.workspace.host(first).is_batch() {
            points.iter().find_map(absent_gpus).into_iter().for_each(console::note);
        }
        Ok(())
    }
}

fn idle_comparisons(point: &PlannedPoint, sweep: &[Draft], is_ad_hoc: bool) -> Vec<Error> {
    let document = &point.job.document;
    let records = Vec::from_iter(sweep.iter().map(|draft| &draft.record));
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
        let place = document.locate(&["metric", name, "same_across"]).filter(|_| !is_ad_hoc);
        Some(Error::new(message).at(place).hint(hint))
    };
    names.into_iter().filter_map(warning).collect()
}

/// A program with a lenient parser reads `{var.cells}` as 0, or keeps its default.
fn misspelt_placeholder(input: &Input) -> Option<Error> {
    let InputKind::Template(text) = &input.kind else { return None };
    // Input files have braces of their own, so only a name with a dot is likely to be a placeholder.
    let (written, meant) = near_misses_in(text).find(|(written, _)| written.contains('.'))?;
    let file = input.from.display();
    let message =
        format!("`{written}` in the template {file} is not a placeholder, so it stays as it is");
    Some(Error::new(message).hint(format!("did you mean `{meant}`?")))
}

fn checkpoint_among_inputs(job: &Job, Draft { record, inputs, .. }: &Draft) -> Option<Error> {
    let continuation = record.continuation.as_ref().filter(|_| job.restart.is_some())?;
    let pattern = continuation.checkpoint.as_ref()?;
    let input = inputs.iter().find(|input| glob::is_match(pattern, &input.to.to_string_lossy()))?;
    let message = format!(
        "the input `{}` is a checkpoint, so job `{}` starts with `restart`, and not with `command`",
        input.to.display(),
        job.name
    );
    let error = Error::new(message).at(job.document.locate(&["checkpoint"]));
    Some(error.hint("leave it out of the inputs, unless that is meant"))
}

/// Runs that differ only in a variable which nothing reads agree whatever they compute.
fn unused_variables(PlannedPoint { job, point, .. }: &PlannedPoint) -> Option<Error> {
    let is_compared = |key: &str| {
        job.metric.values().flat_map(|it| it.same_across.iter()).any(|it| it == key || it == "vars")
    };
    let is_unused = |key: &&String| {
        key.starts_with("vars.") && is_compared(key) && job.placeholders().all(|it| it != *key)
    };
    let has_no_other_use = job.templates.is_empty() && job.depends_on.is_empty();
    let key = point.keys().find(is_unused).filter(|_| has_no_other_use)?;
    let message = format!(
        "job `{}` does not use `{key}`, so its runs are compared with nothing but their repeats",
        job.name
    );
    let hint = format!("write `{{{key}}}` in its command, or in a file under `templates`");
    Some(Error::new(message).hint(hint))
}

fn unlaunched_ranks(job: &Job, Draft { record, .. }: &Draft) -> Option<Error> {
    let is_unlaunched = !job.launches() && job.placeholders().all(|name| name != "launcher");
    let has_mpi = record.libraries.keys().any(|name| name.starts_with("libmpi"));
    (is_unlaunched && has_mpi && record.request.ranks > 1).then(|| {
        error!(
            "job `{}` asks for several ranks, but `launch = false` starts its MPI program once",
            job.name
        )
        .at(job.document.locate(&["launch"]))
        .hint("leave `launch` out, or put `{launcher}` in front of the program")
    })
}

/// `run solve --vary vars.n=64,512` would solve one mesh twice, under two labels.
fn unvaried_earlier_job(later: &PlannedPoint, name: &str, all: &[PlannedPoint]) -> Option<Error> {
    let earlier = all.iter().find(|point| point.job.name == name)?;
    let is_shared = |key: &&String| {
        key.starts_with("vars.")
            && !earlier.point.contains_key(*key)
            && earlier.job.placeholders().any(|it| it == *key)
    };
    let (key, job) = (later.point.keys().find(is_shared)?, &later.job.name);
    let message =
        format!("job `{job}` varies `{key}`, but job `{name}` before it keeps one value of that");
    let hint = format!("vary it in both jobs, or name both: `sortie run {name} {job}`");
    Some(Error::new(message).hint(hint))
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
            .any(|name| crate::node::GpuModel::find(name).is_none_or(|it| it.name == *own))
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
