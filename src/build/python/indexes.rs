//! Hands the indexes of pip's configuration to uv, which reads none of it.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::requirements::{address_of, value_of};
use crate::host::{Document, Environment, files};

const KEYS: [&str; 6] =
    ["index-url", "extra-index-url", "find-links", "no-index", "trusted-host", "cert"];
/// With one of these set, the user has told uv where to look.
const OF_UV: [&str; 4] = ["UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_CONFIG_FILE"];

/// What pip's files and variables say about indexes.
#[derive(Default)]
pub struct PipSettings(IndexMap<String, String>);

fn user_folder(environment: &Environment) -> Option<PathBuf> {
    let usual = || environment.get("HOME").map(|home| Path::new(home).join(".config"));
    environment.get("XDG_CONFIG_HOME").map(PathBuf::from).or_else(usual)
}

impl PipSettings {
    /// Returns none if uv, when started in `folder`, has an index of its own.
    pub fn for_uv(folder: &Path, environment: &Environment) -> Self {
        let of_user = user_folder(environment);
        let own =
            folder.ancestors().map(Path::to_owned).chain(of_user.iter().map(|it| it.join("uv")));
        let own = own.chain(["/etc/uv".into()]).map(|it| it.join("uv.toml"));
        let text = |file: PathBuf| files::read_text(&file, Document::SIZE_LIMIT).ok();
        let mut settings = Self::default();
        if OF_UV.iter().any(|it| environment.get(it).is_some())
            || own.filter_map(text).any(|it| it.contains("index"))
        {
            return settings;
        }
        let named = environment.get("PIP_CONFIG_FILE");
        let legacy = environment.get("HOME").map(|home| Path::new(home).join(".pip/pip.conf"));
        let all = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf"].map(PathBuf::from).into_iter();
        let all = all.chain(legacy).chain(of_user.map(|it| it.join("pip/pip.conf")));
        for file in all.filter(|_| named != Some("/dev/null")).chain(named.map(PathBuf::from)) {
            settings.add_file(&text(file).unwrap_or_default());
        }
        for key in KEYS {
            let variable = format!("PIP_{}", key.to_uppercase().replace('-', "_"));
            settings.0.extend(environment.get(&variable).map(|it| (key.to_owned(), it.to_owned())));
        }
        settings
    }

    fn add_file(&mut self, text: &str) {
        for wanted in ["[global]", "[install]"] {
            let (mut section, mut key) = ("", None::<String>);
            for line in text.lines().filter(|it| !it.trim_start().starts_with(['#', ';'])) {
                if line.starts_with('[') {
                    (section, key) = (line.trim(), None);
                } else if let Some(key) = key.as_ref().filter(|_| line.starts_with([' ', '\t'])) {
                    *self.0.entry(key.clone()).or_default() += line;
                } else if let Some((name, value)) =
                    line.split_once(['=', ':']).filter(|_| section == wanted)
                {
                    let name = key.insert(name.trim().replace('_', "-"));
                    self.0.insert(name.clone(), value.trim().to_owned());
                }
            }
        }
    }

    pub fn certificates(&self) -> Option<&String> {
        self.0.get("cert")
    }

    pub fn trusted_hosts(&self) -> Option<&String> {
        self.0.get("trusted-host")
    }

    /// The settings as lines of a requirements file, whose `own` options come first.
    pub fn options(&self, own: &[String]) -> Vec<String> {
        let values = |key: &str| self.0.get(key).into_iter().flat_map(|it| it.split_whitespace());
        let address =
            |it: &str| if it.starts_with('/') { address_of(Path::new(it)) } else { it.to_owned() };
        let is_missing = |it: &&str| it.starts_with('/') && !Path::new(it).exists();
        let links = values("find-links").filter(|it| !is_missing(it));
        let mut lines = Vec::from_iter(links.map(|it| format!("--find-links {}", address(it))));
        let has_index = own.iter().any(|it| value_of(it, "-i", "--index-url").is_some());
        let is_on = |it: &str| ["1", "true", "yes", "on"].contains(&&*it.to_lowercase());
        if values("no-index").any(is_on) && !has_index {
            lines.push("--no-index".into());
        } else if !own.iter().any(|it| it == "--no-index") {
            let main = values("index-url").filter(|_| !has_index);
            lines.extend(main.map(|it| format!("--index-url {}", address(it))));
            lines.extend(
                values("extra-index-url").map(|it| format!("--extra-index-url {}", address(it))),
            );
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_section_of_the_command_and_then_the_file_itself_count_most() {
        let mut settings = PipSettings::default();
        settings.add_file(
            "[install]\nindex_url = https://b/\n[global]\nindex-url = https://a/\n\
             extra-index-url =\n  https://c/\n  https://d/\n[download]\nno-index = true\n",
        );
        let extra = ["--extra-index-url https://c/", "--extra-index-url https://d/"];
        assert_eq!(settings.options(&[]), ["--index-url https://b/", extra[0], extra[1]]);
        assert_eq!(settings.options(&["-i https://e/".into()]), extra);
    }
}
