//! What the versions of a shipped package cannot be built with, and the choice of one that can.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::toolkit::Toolkit;
use super::tools::{dotted, version_in};
use crate::diagnostic::Result;
use crate::diagnostic::console::note_once;
use crate::host::Document;
use crate::node::GpuModel;

/// An item of `unsupported` in a file of `data/packages/`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Unsupported {
    /// The package's versions that this is about.
    versions: Range,
    /// GPUs, by their `{gpu_family}`.
    #[serde(default)]
    gpu_families: Vec<String>,
    /// Versions of the entries of `data/toolkits.toml`.
    #[serde(default)]
    pub toolkits: BTreeMap<String, Range>,
    /// The limit is lifted by a later table, or by the recipe, that sets this option.
    pub unless_option: Option<String>,
}

/// The versions from one up to another, which is not among them.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Range {
    from: Option<String>,
    before: Option<String>,
}

impl Range {
    /// An unknown version, such as a branch's name, is in no range.
    fn holds(&self, version: &[u32]) -> bool {
        let is_before = |bound: &String| version < version_in(bound).as_slice();
        !version.is_empty()
            && !self.from.as_ref().is_some_and(is_before)
            && self.before.as_ref().is_none_or(is_before)
    }
}

/// Gives the version of the toolkit of a name, which is empty if it is not known.
pub type ToolkitVersion<'a> = &'a mut dyn FnMut(&str, &Toolkit) -> Result<Vec<u32>>;

/// The limits of one package, and what it is to be built with.
pub struct VersionChoice<'a> {
    pub name: &'a str,
    pub limits: Vec<Unsupported>,
    pub gpus: &'a [&'a GpuModel],
    pub toolkit_version: ToolkitVersion<'a>,
}

/// What a version does not support, and how a user can do without it.
struct Conflict {
    subject: String,
    remedy: String,
}

impl VersionChoice<'_> {
    /// The recipe's version if it has one, or else the first of `offered` that suits.
    pub fn choose(&mut self, own: &Document, offered: &[String]) -> Result<Option<String>> {
        let name = self.name;
        let written: Option<String> = own.value("version")?;
        let Some(wanted) = written.as_ref().or(offered.first()) else { return Ok(None) };
        let Some(Conflict { subject, remedy }) = self.conflict(wanted)? else {
            return Ok(Some(wanted.clone()));
        };
        let problem = format!("{name} {wanted} does not support {subject}");
        let mut error = error!("{problem}").at(written.as_ref().and(own.locate(&["version"])));
        for other in offered.iter().filter(|other| *other != wanted) {
            match self.conflict(other)? {
                None if written.is_none() => {
                    note_once(format!("{problem}, so {other} is used"));
                    return Ok(Some(other.clone()));
                }
                None => {
                    error = error.hint(format!("leave `version` out to get {other}, which does"));
                    break;
                }
                Some(Conflict { subject, .. }) if Some(other) == offered.last() => {
                    error = error.hint(format!("{other} does not support {subject}"));
                }
                Some(_) => {}
            }
        }
        Err(error.hint(remedy).hint(format!(
            "to build a release without this check, name its tag with `ref` in `[package.{name}]`"
        )))
    }

    fn conflict(&mut self, version: &str) -> Result<Option<Conflict>> {
        let version = version_in(version);
        for limit in self.limits.iter().filter(|limit| limit.versions.holds(&version)) {
            if let Some(gpu) = self.gpus.iter().find(|it| limit.gpu_families.contains(&it.kokkos)) {
                let remedy = "another GPU can be chosen with `--gpu`".into();
                return Ok(Some(Conflict { subject: format!("the {}", gpu.title), remedy }));
            }
            for (name, range) in &limit.toolkits {
                let Some(toolkit) = Toolkit::named(name) else { continue };
                let (found, title) = ((self.toolkit_version)(name, toolkit)?, &toolkit.title);
                if range.holds(&found) {
                    let wanted = match (&range.from, &range.before) {
                        (Some(from), _) => format!("older than {from}"),
                        (None, before) => format!("{} or newer", before.as_deref().unwrap_or("")),
                    };
                    return Ok(Some(Conflict {
                        subject: format!("{title} {}", dotted(&found)),
                        remedy: format!("the toolchain's `modules` can name {title} {wanted}"),
                    }));
                }
            }
        }
        Ok(None)
    }
}
