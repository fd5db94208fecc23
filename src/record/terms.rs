//! Which attempts of a run had which request, code and goal.

use std::path::PathBuf;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{InputUsed, Provenance, Record, WatchKind};
use crate::diagnostic::text::count;
use crate::host::{Digest, shell};
use crate::job::names;
use crate::recipe::Scalar;
use crate::shape::Request;

/// What some attempts in a row had. `resume` adds one to the record when it changes any of this.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    /// The numbers of those attempts. The list is empty if none has started.
    pub attempts: Vec<u32>,
    pub request: Request,
    /// Such as "step at least 2000".
    pub goal: Option<String>,
    /// A digest of the builds, programs, inputs and data. It changes only with `resume --rebuild`.
    pub code: String,
    pub source: Provenance,
    pub builds: Vec<PathBuf>,
    pub inputs: Vec<InputUsed>,
    pub modules: Vec<String>,
    pub command: Vec<String>,
    pub restart: Vec<String>,
    pub vars: IndexMap<String, Scalar>,
}

impl Record {
    /// Its present terms, which those of its `started` attempts have had that had no earlier ones.
    pub fn terms(&self, started: u32) -> Terms {
        let before = self.earlier_terms.iter().flat_map(|it| &it.attempts).max().unwrap_or(&0);
        let is_code =
            |kind| [WatchKind::Program, WatchKind::Library, WatchKind::Data].contains(&kind);
        let programs = self.watched.iter().filter(|it| is_code(it.kind));
        let builds = Vec::from_iter(self.packages.iter().map(|package| package.prefix.clone()));
        let copied = self.project_copy.iter().map(|copy| &copy.frozen);
        let sources =
            self.watched.iter().filter(|it| it.kind == WatchKind::Frozen).map(|it| &it.path);
        let sources =
            sources.filter(|it| !it.parent().is_some_and(|it| it.ends_with(names::INPUTS)));
        let mut code = Digest::default();
        code.add_all(
            builds.iter().chain(copied).chain(sources).map(|it| it.as_os_str().as_encoded_bytes()),
        );
        code.add_all(self.inputs.iter().filter_map(|input| input.digest.as_ref()));
        code.add_all(programs.filter_map(|program| program.state.as_ref()));
        code.add_all(self.script.iter().map(|script| &script.digest));
        Terms {
            attempts: (before + 1..=started).collect(),
            request: self.request.clone(),
            goal: self.goal().map(|goal| goal.to_string()),
            code: code.short(),
            source: self.source.clone(),
            builds,
            inputs: self.inputs.clone(),
            modules: self.modules.to_vec(),
            command: self.command.clone(),
            restart: self.restart.clone(),
            vars: self.vars.clone(),
        }
    }

    /// The terms of all its attempts, the present ones last. It is empty if they have never changed.
    pub fn history(&self) -> Vec<Terms> {
        let mut all = self.earlier_terms.clone();
        all.retain(|terms| !terms.attempts.is_empty());
        if !all.is_empty() {
            all.push(self.terms(self.outcome.attempt));
        }
        all
    }

    /// The request of the attempt with this number.
    pub(super) fn request_of(&self, attempt: u32) -> &Request {
        let earlier = self.earlier_terms.iter().find(|terms| terms.attempts.contains(&attempt));
        earlier.map_or(&self.request, |terms| &terms.request)
    }
}

impl Terms {
    /// Such as "attempts 1 to 3".
    pub fn label(&self) -> String {
        match self.attempts[..] {
            [] => "next attempt".into(),
            [only] => format!("attempt {only}"),
            [first, .., last] => format!("attempts {first} to {last}"),
        }
    }

    /// The request, the code and the goal in one line.
    pub fn text(&self) -> String {
        let Request { partition, account, time, memory, ranks, .. } = &self.request;
        let commit = self.source.commit.as_ref().map(|commit| {
            let changes = if self.source.changed.is_empty() { "" } else { " with changes" };
            format!(" (commit {}{changes})", commit.get(..10).unwrap_or(commit))
        });
        let parts = [
            Some(count(*ranks, "rank")),
            partition.as_ref().map(|name| format!("on {name}")),
            account.as_ref().map(|name| format!("account {}", shell::quote(name))),
            time.map(|time| format!("for up to {time}")),
            memory.map(|memory| format!("{memory} a node")),
            Some(format!("code {}{}", self.code, commit.unwrap_or_default())),
            self.goal.as_ref().map(|goal| format!("until {goal}")),
        ];
        Vec::from_iter(parts.into_iter().flatten()).join(", ")
    }
}
