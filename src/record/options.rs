//! The options for `sbatch` that follow from a run's record.

use super::Record;
use crate::shape::Request;

impl Record {
    /// The options of `request`, and sortie's own. A script that sortie will not follow has no `output`.
    pub fn batch_options(&self, request: &Request, output: Option<&str>) -> Vec<String> {
        let mut options = self.named_options(request);
        let Some(output) = output else { return options };
        options.extend([format!("--output={output}"), APPEND.into()]);
        // The user's own comment stays, since a site may want it. The job is then found by its folder.
        if request.option("comment").is_none() {
            options.push(format!("--comment={}", self.token));
        }
        options.extend(self.continuing_options(request));
        options
    }

    /// As `batch_options`, without those that differ between the runs of an array.
    pub fn shared_options(&self) -> Vec<String> {
        let request = &self.request;
        [self.named_options(request), vec![APPEND.into()], self.continuing_options(request)]
            .concat()
    }

    fn named_options(&self, request: &Request) -> Vec<String> {
        let name = request.option("job-name").is_none();
        let name = name.then(|| format!("--job-name={}", self.scheduler_name));
        name.into_iter().chain(request.options.iter().cloned()).collect()
    }

    fn continuing_options(&self, request: &Request) -> Vec<String> {
        let mut options = Vec::new();
        let Some(continuation) = &self.continuation else { return options };
        if let Some((stop, limit)) = continuation.signal.zip(request.time) {
            options.push(format!("--signal=B:{}@{}", stop.signal_for_script(), stop.lead(limit)));
        }
        if !request.options.iter().any(|option| option == "--requeue" || option == "--no-requeue") {
            let may_requeue = continuation.attempts > 1;
            options.push(if may_requeue { "--requeue" } else { "--no-requeue" }.into());
        }
        options
    }
}

/// Each attempt adds to the output of those before it.
const APPEND: &str = "--open-mode=append";
