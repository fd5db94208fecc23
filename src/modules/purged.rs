//! Finds the modules that the user loaded, and that a toolchain's `module purge` or `module reset` takes away.

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use regex::Regex;

use super::load::{TIMEOUT, bash, listed_in, loaded_in, parse_env};
use super::plan::FIND_MODULE;
use crate::diagnostic::OkOrLog;
use crate::host::Environment;

/// The modules of `shell` that are not among `kept`, without those that the site or another module loaded.
pub fn purged_from(shell: &Environment, kept: &[String]) -> Vec<String> {
    let mut purged = loaded_in(shell);
    let dependencies = dependencies(shell);
    purged.retain(|name| !kept.contains(name) && !dependencies.contains(name));
    if !purged.is_empty() {
        let defaults = site_defaults(shell);
        purged.retain(|name| !defaults.contains(name));
    }
    purged
}

/// The modules with which a new login starts. `module reset` fails where the site has none.
fn site_defaults(shell: &Environment) -> Vec<String> {
    let script = format!(
        "{FIND_MODULE}{{ module --force purge || module purge; module reset; }} >&2\nenv -0"
    );
    let printed = bash(&script, shell).read(TIMEOUT).ok_or_log();
    listed_in(&parse_env(&printed.unwrap_or_default()))
}

/// The modules that others brought in. Lmod gives each a depth, in a Lua table that it spreads over
/// variables. Environment Modules gives each a tag.
fn dependencies(shell: &Environment) -> Vec<String> {
    static DEPTH: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?s)fullName\W*?=\s*"([^"]+)".*?stackDepth\W*?=\s*(\d+)"#)
            .expect("the pattern is valid")
    });
    let pieces = (1..).map_while(|number| shell.get(&format!("_ModuleTable{number:03}_")));
    let table = BASE64_STANDARD.decode(String::from_iter(pieces)).ok_or_log().unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let deep = DEPTH.captures_iter(&table).filter(|entry| &entry[2] != "0");
    let tags = shell.get("__MODULES_LMTAG").unwrap_or_default().split(':');
    let tagged = tags.filter_map(|entry| entry.split_once('&'));
    let tagged = tagged.filter(|(_, tags)| tags.split('&').any(|tag| tag == "auto-loaded"));
    deep.map(|entry| entry[1].to_owned()).chain(tagged.map(|(name, _)| name.to_owned())).collect()
}
