//! Where a package comes from, as its keys and the user's configuration say.

use std::path::{Path, PathBuf};

use crate::build::{BuildContext, PackageNode};
use crate::diagnostic::{Error, Result};
use crate::host::{Readers, Word, secrets};
use crate::recipe::{Package, Placeholders};

/// Where a package comes from.
pub enum Origin {
    /// A folder that a person edits.
    Folder,
    /// A source that never changes once it is pinned. A script may do without one.
    Fixed(Option<Remote>),
    /// The package is already installed: where the user's configuration says, or else at its `prefix`.
    Prefix(Option<PathBuf>),
}

/// The address of a source that is downloaded.
pub struct Remote {
    pub kind: RemoteKind,
    /// The address for display: its variables are not expanded, and any password is masked.
    pub written: String,
    pub address: String,
    /// The checksum or the whole commit, where the recipe itself gives it.
    pub given_pin: Option<String>,
}

/// How a source is downloaded.
pub enum RemoteKind {
    Git { reference: Option<String> },
    Archive,
}

impl Remote {
    pub fn key(&self) -> &'static str {
        match self.kind {
            RemoteKind::Git { .. } => "git",
            RemoteKind::Archive => "url",
        }
    }

    pub fn reference(&self) -> Option<&str> {
        match &self.kind {
            RemoteKind::Git { reference } => reference.as_deref(),
            RemoteKind::Archive => None,
        }
    }

    /// Who may read a copy of the source. One that took a password is for its owner alone.
    pub fn readers(&self) -> Readers {
        match self.local_path() {
            Some(path) if path.exists() || !self.address.contains('%') => Readers::of(path),
            Some(_) => Readers::Owner,
            None if secrets::mask_addresses(&self.address) != self.address => Readers::Owner,
            None => Readers::All,
        }
    }

    /// If the address has a user's name or a password, returns its start with them and without.
    pub fn login(&self) -> Option<(String, String)> {
        let (scheme, rest) =
            self.address.split_once("://").filter(|(it, _)| !it.contains("ssh"))?;
        let (user, host) = rest.split('/').next()?.rsplit_once('@')?;
        Some((format!("{scheme}://{user}@{host}/"), format!("{scheme}://{host}/")))
    }

    /// The path of the source, if it is on this machine.
    pub fn local_path(&self) -> Option<&Path> {
        let path = self.address.strip_prefix("file://").unwrap_or(&self.address);
        path.starts_with('/').then(|| Path::new(path))
    }
}

impl std::fmt::Display for Remote {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.written)?;
        self.reference().map_or(Ok(()), |name| write!(f, " at {name}"))
    }
}

/// Whether `text` is a whole SHA-1 or SHA-256.
pub fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl PackageNode {
    pub fn origin(&self, context: &BuildContext) -> Result<Origin> {
        let package = &self.package;
        let refuse = |key, message: &str, hint: &str| {
            Err(Error::new(message).at(self.document.locate(&[key])).hint(hint))
        };
        let configured = context.config.package_prefix(&context.site.name, &self.name);
        if let Some(prefix) = configured.filter(|_| !self.is_project) {
            return Ok(Origin::Prefix(Some(prefix)));
        }
        // The last of several such keys wins, since an `[on.*]` table laid it over the others.
        let place = self.document.keys().filter(|key| Package::PLACES.contains(key)).last();
        let place = if package.prefix.is_some() { Some("prefix") } else { place };
        let origin = match (place, &package.git, &package.url) {
            (Some("prefix"), ..) => return Ok(Origin::Prefix(None)),
            (Some("git"), Some(repository), _) => {
                let reference =
                    package.git_ref.as_deref().map(|text| self.with_version(text)).transpose()?;
                if reference.as_ref().is_some_and(|name| !is_reference(name)) {
                    let hint = "leave `ref` out for the repository's main branch";
                    return refuse("ref", "this is not a branch, a tag or a commit", hint);
                }
                let commit = reference.clone().filter(|name| is_hash(name));
                let kind = RemoteKind::Git { reference };
                Origin::Fixed(Some(self.remote(context, kind, repository, commit)?))
            }
            (Some("url"), _, Some(url)) => {
                let sum = package.sha256.as_deref().map(|sum| sum.trim().to_lowercase());
                let sum = sum.map(|sum| sum.trim_start_matches("sha256:").to_owned());
                if sum.as_ref().is_some_and(|sum| sum.len() != 64 || !is_hash(sum)) {
                    let hint =
                        "give what `sha256sum` prints, or leave it out to pin the first download";
                    return refuse("sha256", "a SHA-256 checksum is 64 hexadecimal digits", hint);
                }
                Origin::Fixed(Some(self.remote(context, RemoteKind::Archive, url, sum)?))
            }
            (Some("spack"), ..) => Origin::Fixed(None),
            _ if package.path.is_some() || self.is_project => Origin::Folder,
            _ if package.script.is_some() || self.is_python_environment => Origin::Fixed(None),
            _ => {
                return Err(error!("package `{}` has no source", self.name)
                    .at(self.document.locate(&[]))
                    .hint("give `git`, `url` or `path`, or `prefix` if it is already installed"));
            }
        };
        for (key, owner) in [("ref", "git"), ("sha256", "url")] {
            if self.document.has(key) && !self.document.has(owner) {
                let message = format!("`{key}` goes with `{owner}`, which {} lacks", self.name);
                return refuse(key, &message, &format!("add `{owner}`, or remove `{key}`"));
            }
        }
        Ok(origin)
    }

    fn remote(
        &self,
        context: &BuildContext,
        kind: RemoteKind,
        text: &str,
        pin: Option<String>,
    ) -> Result<Remote> {
        let written = self.with_version(text.trim())?;
        let mut placeholders = Placeholders::default();
        placeholders.set_path("source", &context.recipe.root);
        let word = placeholders.filling(&self.document).word(&written)?;
        if let Some(name) = word.unset_variable(context.environment) {
            let message = format!("the source of {} needs ${name}, which is not set", self.name);
            return Err(Error::new(message)
                .at(self.document.locate_text(text))
                .hint("set it in your shell: sources are fetched before any module is loaded"));
        }
        let mut address = word.expand(context.environment);
        // As for git, a colon before the first slash tells `host:path` and `scheme://` from a folder.
        if !address.split('/').next().is_some_and(|first| first.contains(':')) {
            let path = context.recipe.resolve_path(&Word::literal(&address), context.environment);
            address = path.to_string_lossy().into_owned();
        }
        let written = secrets::mask_addresses(&written).into_owned();
        Ok(Remote { kind, written, address, given_pin: pin.map(|pin| pin.to_lowercase()) })
    }
}

/// Refuses what git would take for an option or a refspec.
fn is_reference(name: &str) -> bool {
    !name.is_empty() && !name.starts_with(['-', '+']) && !name.contains([':', '*', ' ', '\n'])
}
