//! Which attempts of a run had which request, code and goal.

use std::path::PathBuf;

use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};

use super::{InputUsed, Provenance, Record, WatchKind};
use crate::diagnostic::text::{count, shortened};
use crate::host::{Digest, shell};
use crate::job::names;
use crate::recipe::Scalar;
use crate::shape::Request;

/// More changed inputs than this are only counted.
const MOST_INPUTS: usize = 5;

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
    /// What the next attempts had otherwise, apart from the request and the goal.
    pub changed_after: Vec<String>,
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
            changed_after: Vec::new(),
        }
    }

    /// Words for each part of the computation that differs from the stored record `old`.
    pub fn changes_since(&self, old: &Self) -> Vec<String> {
        let mut new = self.clone();
        new.mask_secrets();
        let states = |record: &Self, kinds: &[WatchKind]| {
            let watched = record.watched.iter().filter(|it| kinds.contains(&it.kind));
            Vec::from_iter(watched.map(|it| (it.path.clone(), it.state.clone())))
        };
        let differ = |kinds: &[WatchKind]| states(&new, kinds) != states(old, kinds);
        let inputs = new.inputs.iter().chain(&old.inputs).filter(|input| {
            let is_in = |record: &Self| {
                record
                    .inputs
                    .iter()
                    .any(|it| (&it.name, &it.digest) == (&input.name, &input.digest))
            };
            !is_in(&new) || !is_in(old)
        });
        let inputs = IndexSet::<_>::from_iter(inputs.map(|it| it.name.display().to_string()));
        let mut changes = differences("vars", &old.vars, &new.vars);
        changes.extend(differences("env", &old.variables, &new.variables));
        let of_shell =
            new.shell_variables.iter().filter(|it| old.shell_variables.get(it.0) != Some(it.1));
        changes.extend(of_shell.map(|(name, _)| format!("${name}")));
        changes.extend(match inputs.len() {
            ..=MOST_INPUTS => Vec::from_iter(inputs.iter().map(|name| format!("the input {name}"))),
            many => vec![count(many, "input")],
        });
        let has_other_files = !inputs.is_empty() || differ(&[WatchKind::Data]);
        let parts = [
            ("`data`", differ(&[WatchKind::Data])),
            (
                "the code",
                differ(&[WatchKind::Program, WatchKind::Library])
                    || new.packages != old.packages
                    || new.project_copy != old.project_copy
                    || (!has_other_files && new.terms(0).code != old.terms(0).code),
            ),
            ("the recipe", new.recipe_digest != old.recipe_digest),
        ];
        changes.extend(parts.into_iter().filter(|it| it.1).map(|it| it.0.to_owned()));
        changes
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

/// Such as "vars.dt from 0.1 to 0.2", for each value in `table` that differs.
fn differences<T: PartialEq + ToString>(
    table: &str,
    old: &IndexMap<String, T>,
    new: &IndexMap<String, T>,
) -> Vec<String> {
    let shown =
        |value: Option<&T>| value.map_or("nothing".into(), |it| shortened(&it.to_string(), 40));
    let names = IndexSet::<_>::from_iter(old.keys().chain(new.keys())).into_iter();
    let changed = names.filter(|name| old.get(*name) != new.get(*name));
    let words =
        |name| format!("{table}.{name} from {} to {}", shown(old.get(name)), shown(new.get(name)));
    changed.map(words).collect()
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
        let Request { partition, account, time, memory, ranks, gpus_per_node, .. } = &self.request;
        let commit = self.source.commit.as_ref().map(|commit| {
            let changes = if self.source.changed.is_empty() { "" } else { " with changes" };
            format!(" (commit {}{changes})", commit.get(..10).unwrap_or(commit))
        });
        let parts = [
            Some(count(*ranks, "rank")),
            (*gpus_per_node > 0).then(|| format!("{} a node", count(*gpus_per_node, "GPU"))),
            partition.as_ref().map(|name| format!("on {name}")),
            account.as_ref().map(|name| format!("account {}", shell::quote(name))),
            time.map(|time| format!("for up to {time}")),
            memory.map(|memory| format!("{memory} a node")),
            Some(format!("code {}{}", self.code, commit.unwrap_or_default())),
            self.goal.as_ref().map(|goal| format!("until {goal}")),
        ];
        let text = Vec::from_iter(parts.into_iter().flatten()).join(", ");
        match self.changed_after.join(", ") {
            changes if changes.is_empty() => text,
            changes => format!("{text}; then changed: {changes}"),
        }
    }
}
