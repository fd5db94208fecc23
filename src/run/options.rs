//! The options for `sbatch` that sortie adds to a request's.

use crate::record::Record;

/// With no `output`, for a script that sortie will not follow.
pub fn for_batch(record: &Record, output: Option<&str>) -> Vec<String> {
    let request = &record.request;
    let mut own = Vec::new();
    if let Some(output) = output {
        own.extend([
            ("output", output.to_owned()),
            ("open-mode", "append".into()),
            ("comment", record.token.clone()),
        ]);
    }
    let continuation = record.continuation.as_ref().filter(|_| output.is_some());
    let warning = continuation.and_then(|continuation| continuation.signal).zip(request.time);
    own.extend(warning.map(|(warning, limit)| {
        ("signal", format!("B:{}@{}", warning.signal_for_script(), warning.lead(limit)))
    }));
    // The user's comment stays, since a site may want it; the job is then found by its folder.
    let is_given =
        |name: &str| ["comment", "job-name"].contains(&name) && request.option(name).is_some();
    let write =
        |(name, value): (&str, String)| (!is_given(name)).then(|| format!("--{name}={value}"));
    let mut options = Vec::from_iter(write(("job-name", record.scheduler_name.clone())));
    options.extend(request.options.iter().cloned());
    options.extend(own.into_iter().filter_map(write));
    if !request.options.iter().any(|option| option == "--requeue" || option == "--no-requeue") {
        options.extend(continuation.map(|continuation| {
            if continuation.attempts > 1 { "--requeue" } else { "--no-requeue" }.to_owned()
        }));
    }
    options
}
