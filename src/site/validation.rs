//! The user's own proof that a profile works: the latest run that passed on its cluster.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::profile::ProfileStatus;
use super::{Config, Site};
use crate::diagnostic::text::slug;
use crate::diagnostic::{Result, console};
use crate::host::files;

/// The latest run that passed on a site. It is stored apart from the run, which `clean` may remove.
#[derive(Debug, Serialize, Deserialize)]
pub struct Validation {
    pub date: Timestamp,
    pub run: String,
    pub project: String,
}

impl Validation {
    fn file(site: &str, config: &Config) -> PathBuf {
        config.state_dir().join("validated").join(slug(site) + ".json")
    }

    /// Stores this validation, unless a later one is stored already.
    pub fn note(&self, site: &str, config: &Config) -> Result<()> {
        let file = Self::file(site, config);
        if files::read_json::<Self>(&file).is_ok_and(|noted| noted.date >= self.date) {
            return Ok(());
        }
        file.parent().map(fs_err::create_dir_all).transpose()?;
        files::write_json(&file, self)
    }
}

impl std::fmt::Display for Validation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let date = self.date.strftime("%Y-%m-%d");
        write!(f, "on {date} by run {} of {}", self.run, self.project)
    }
}

impl Site {
    /// Marks the site as tested if a run of this user's has passed there, and returns that run.
    pub fn recall_validation(&mut self, config: &Config) -> Option<Validation> {
        let file = Some(Validation::file(&self.name, config)).filter(|file| file.exists())?;
        let validation = files::read_json(&file).inspect_err(console::warn).ok()?;
        self.profile.status = ProfileStatus::Tested;
        Some(validation)
    }
}
