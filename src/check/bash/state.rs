//! What a shell holds at one moment: variables, its folder, and the files that it has written.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::syntax::ShellCommand;
use super::{Place, Source};
use crate::host::Environment;

/// Stands in a value for text that cannot be worked out, and may be empty or several words.
pub const UNKNOWN: char = '\u{10fffd}';
/// As `UNKNOWN`, for one word that is not empty, such as a job's id.
pub const SOMETHING: char = '\u{10fffc}';

/// Stands for the folder in which Slurm keeps the copy of the script that it runs.
pub const SPOOL: &str = "/var/spool/slurmd/job";

pub fn is_known(text: &str) -> bool {
    text.is_ascii() || !text.contains([UNKNOWN, SOMETHING])
}

/// What a copy of `text` costs of the reader's budget.
pub(super) fn steps_for(text: &str) -> usize {
    1 + text.len() / 64
}

/// Writes the unknown parts of `text` as three dots, for a message.
pub fn shown(text: &str) -> String {
    text.replace([UNKNOWN, SOMETHING], "...")
}

/// An expanded value, parts of which may be unknown.
#[derive(Debug, Clone)]
pub struct Text {
    pub value: String,
    /// Where it was written, unless it came from outside the script.
    pub place: Option<Place>,
    /// Where the batch shell expanded a per-rank variable into it, before any rank had started.
    pub early: Option<Place>,
}

impl Text {
    pub fn new(value: impl Into<String>) -> Self {
        Self { value: value.into(), place: None, early: None }
    }

    pub fn known(&self) -> Option<&str> {
        is_known(&self.value).then_some(&self.value)
    }

    /// Other text from the same place.
    pub fn with(&self, value: impl Into<String>) -> Self {
        Self { value: value.into(), place: self.place.clone(), early: self.early.clone() }
    }

    /// The last part of a path.
    pub fn file_name(&self) -> &str {
        self.value.rsplit('/').next().unwrap_or_default()
    }
}

impl AsRef<str> for Text {
    fn as_ref(&self) -> &str {
        &self.value
    }
}

/// The subscript of an item in an indexed or an associative array.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ArrayKey {
    Index(i64),
    Name(String),
}

/// A plain variable is an array with the one index 0, as in bash. One without items is unset.
#[derive(Debug, Clone, Default)]
pub(super) struct Variable {
    pub items: BTreeMap<ArrayKey, Text>,
    pub exported: bool,
    pub associative: bool,
    pub integer: bool,
    /// The variable may have more items than these, and these may have other values.
    pub is_uncertain: bool,
}

type Function = (Rc<Source>, Rc<ShellCommand>);

/// The state of a shell. It is cheap to copy, so each branch and each command gets its own.
///
/// A new field needs a line in `merge`, and in `child` unless a new shell inherits it.
#[derive(Debug, Clone, Default)]
pub struct State {
    pub(super) variables: Rc<BTreeMap<Rc<str>, Rc<Variable>>>,
    pub(super) functions: Rc<BTreeMap<String, Function>>,
    pub(super) files: Rc<BTreeMap<String, Text>>,
    /// `$1` and on; `None` where they are unknown.
    pub(super) arguments: Option<Rc<[Text]>>,
    pub(super) exports_all: bool,
    /// The working folder, from where the job was submitted. Empty for that folder itself.
    pub folder: String,
    pub pipefail: bool,
    /// Variables that only a rank should expand. Empty inside a rank.
    pub per_rank: &'static [&'static str],
    /// Something unread, such as a sourced file that is not here, may have set variables.
    pub open: bool,
}

impl State {
    pub fn get(&self, name: &str) -> Option<&Text> {
        self.variables.get(name)?.items.get(&ArrayKey::Index(0))
    }

    /// The value that a program started now would see.
    pub fn exported(&self, name: &str) -> Option<&Text> {
        self.get(name).filter(|_| self.variables[name].exported)
    }

    /// Whether `name` is a per-rank variable that this shell has from Slurm, not from a rank.
    pub(super) fn is_per_rank(&self, name: &str) -> bool {
        self.per_rank.contains(&name) && self.get(name).is_none_or(|text| text.place.is_none())
    }

    pub fn exports(&self) -> impl Iterator<Item = (&str, &Text)> {
        let exported = self.variables.iter().filter(|(_, variable)| variable.exported);
        exported.filter_map(|(name, variable)| {
            Some((&**name, variable.items.get(&ArrayKey::Index(0))?))
        })
    }

    /// The variables that the job's own text has set, exported or not.
    pub fn own(&self) -> impl Iterator<Item = (&str, &Text)> {
        let all = self.variables.keys().filter_map(|name| Some((&**name, self.get(name)?)));
        all.filter(|(_, text)| text.place.is_some())
    }

    /// The number of items in the array `name`, if they are known and start at 0 without a gap.
    pub fn length(&self, name: &str) -> Option<usize> {
        let items = &self.variables.get(name).filter(|it| !it.is_uncertain)?.items;
        let is_dense = *items.last_key_value()?.0 == ArrayKey::Index(items.len() as i64 - 1);
        (is_dense && items.values().all(|it| is_known(&it.value))).then_some(items.len())
    }

    /// Makes this the shell of a batch script, which knows only the path of Slurm's copy.
    pub fn start_from_spool(&mut self) {
        for name in ["0", "BASH_SOURCE"] {
            self.set(name, Text::new(format!("{SPOOL}/slurm_script")));
        }
    }

    pub fn environment(&self) -> Environment {
        self.exports().map(|(name, text)| (name, &text.value)).collect()
    }

    pub(super) fn variable(&mut self, name: &str) -> &mut Variable {
        Rc::make_mut(Rc::make_mut(&mut self.variables).entry(name.into()).or_default())
    }

    pub fn set(&mut self, name: &str, text: Text) {
        let exports_all = self.exports_all;
        let variable = self.variable(name);
        variable.exported |= exports_all;
        variable.items.insert(ArrayKey::Index(0), text);
    }

    pub fn export(&mut self, name: &str, text: Text) {
        self.set(name, text);
        self.variable(name).exported = true;
    }

    pub fn unset(&mut self, name: &str) {
        *self.variable(name) = Variable::default();
    }

    pub(super) fn forget(&mut self, name: &str) {
        let variable = self.variable(name);
        variable.items = [(ArrayKey::Index(0), Text::new(UNKNOWN))].into();
        variable.is_uncertain = true;
    }

    pub(super) fn forget_empty(&mut self) {
        let is_empty = |name: &&Rc<str>| self.get(name).is_some_and(|text| text.value.is_empty());
        let names: Vec<Rc<str>> = self.variables.keys().filter(is_empty).cloned().collect();
        names.iter().for_each(|name| self.forget(name));
    }

    /// The state of a new shell that this one starts.
    pub fn child(&self, arguments: &[Text]) -> Self {
        let exported = self.variables.iter().filter(|(_, variable)| variable.exported);
        Self {
            variables: Rc::new(exported.map(|(name, kept)| (name.clone(), kept.clone())).collect()),
            arguments: Some(arguments.into()),
            exports_all: false,
            pipefail: false,
            ..self.clone()
        }
    }

    /// `path` as seen from where the job was submitted.
    pub fn resolve(&self, path: &str) -> String {
        let rooted = path.starts_with(['/', UNKNOWN, SOMETHING]) || self.folder.is_empty();
        let whole = if rooted { path.to_owned() } else { format!("{}/{path}", self.folder) };
        let parts: Vec<&str> = whole.split('/').filter(|part| !["", "."].contains(part)).collect();
        format!("{}{}", if whole.starts_with('/') { "/" } else { "" }, parts.join("/"))
    }

    /// What the script itself has written to `path`.
    pub fn written(&self, path: &str) -> Option<&Text> {
        self.files.get(&self.resolve(path))
    }

    pub(super) fn write(&mut self, path: &str, text: Text) {
        let path = self.resolve(path);
        Rc::make_mut(&mut self.files).insert(path, text);
    }

    /// The steps of the reader's budget that keeping this state costs, beyond what it shares with `kept`.
    pub(super) fn steps_beside(&self, kept: &Self) -> usize {
        let mut steps = 0;
        if !Rc::ptr_eq(&self.variables, &kept.variables) {
            let mut others = kept.variables.iter().peekable();
            let changed = self.variables.iter().filter(|(name, own)| {
                while others.next_if(|(other, _)| other < name).is_some() {}
                others.peek().is_none_or(|(_, other)| !Rc::ptr_eq(own, other))
            });
            let items = changed.flat_map(|(_, variable)| variable.items.values());
            steps +=
                self.variables.len() / 16 + items.map(|it| steps_for(&it.value)).sum::<usize>();
        }
        if !Rc::ptr_eq(&self.files, &kept.files) {
            steps += self.files.values().map(|it| steps_for(&it.value)).sum::<usize>() / 4;
        }
        if !Rc::ptr_eq(&self.functions, &kept.functions) {
            steps += self.functions.len() / 4;
        }
        steps
    }

    /// Joins two branches: a value that differs between this state and `other` becomes unknown.
    pub(super) fn merge(&mut self, other: &Self) {
        if !Rc::ptr_eq(&self.variables, &other.variables) {
            let names: BTreeSet<_> =
                self.variables.keys().chain(other.variables.keys()).cloned().collect();
            for name in names {
                let theirs = other.variables.get(&name);
                if !self.variables.get(&name).zip(theirs).is_some_and(|(a, b)| a.agrees_with(b)) {
                    self.forget(&name);
                    self.variable(&name).exported |= theirs.is_some_and(|theirs| theirs.exported);
                }
            }
        }
        if !Rc::ptr_eq(&self.files, &other.files) {
            for (path, theirs) in other.files.iter() {
                let ours = Rc::make_mut(&mut self.files).entry(path.clone());
                let ours = ours.or_insert_with(|| theirs.clone());
                if ours.value != theirs.value {
                    *ours = Text::new(UNKNOWN);
                }
            }
        }
        if !Rc::ptr_eq(&self.functions, &other.functions) {
            for (name, function) in other.functions.iter() {
                Rc::make_mut(&mut self.functions).entry(name.clone()).or_insert(function.clone());
            }
        }
        let count = |state: &Self| state.arguments.as_ref().map(|all| all.len());
        if count(self) != count(other) {
            self.arguments = None;
        }
        if self.folder != other.folder {
            self.folder = UNKNOWN.into();
        }
        self.pipefail |= other.pipefail;
        self.open |= other.open;
    }
}

impl Variable {
    fn agrees_with(&self, other: &Self) -> bool {
        fn values(variable: &Variable) -> impl Iterator<Item = (&ArrayKey, &str)> {
            variable.items.iter().map(|(key, text)| (key, text.value.as_str()))
        }
        std::ptr::eq(self, other)
            || ((self.exported, self.is_uncertain) == (other.exported, other.is_uncertain)
                && values(self).eq(values(other)))
    }
}
