//! The request of a stored script that is submitted again with further options.

use super::plan::request_on;
use crate::check::{self, CheckContext, Rule};
use crate::diagnostic::{Finding, Result};
use crate::job::names;
use crate::record::{Run, ScriptCall};
use crate::run::Workspace;
use crate::run::check::stop_for_with;
use crate::shape::Request;
use crate::slurm::own_script::submitting_environment;

impl Workspace<'_> {
    /// Fails if `options` draw an error that the script had not drawn with those that `run` has.
    pub(in crate::run) fn request_of_stored_script(
        &self,
        run: &Run,
        options: &[String],
        allowed: &[Rule],
    ) -> Result<Request> {
        let Some(script) = &run.record.script else { return Ok(run.record.request.clone()) };
        let call = ScriptCall::read(&script.leader)?;
        let bytes = check::read_script(&script.leader.join(names::SPOOL).join(names::OWN_SCRIPT))?;
        let (text, site) = (String::from_utf8_lossy(&bytes), &self.site);
        let environment = submitting_environment(self.environment, call.variables.iter());
        let [before, mut now] = [&script.options[..], options].map(|added| {
            let flags = [&call.options[..], added].concat();
            let context = CheckContext::for_script(
                &script.path,
                &text,
                &call.folder,
                &flags,
                site,
                &environment,
            );
            check::script(&run.record.job, &text, &context)
        });
        let is_old = |it: &Finding| {
            before.findings.iter().any(|old| (&old.rule, &old.message) == (&it.rule, &it.message))
        };
        now.findings
            .retain(|it| !is_old(it) && allowed.iter().all(|rule| rule.as_str() != it.rule));
        stop_for_with(now.findings, false, |_| "ask for less".into())?;
        Ok(request_on(run.record.scheduler, &now.reading.requests))
    }
}
