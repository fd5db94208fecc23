//! The exact packages of an environment, as `sortie.lock` holds them.

use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::build::commands::project_of;
use crate::host::secrets::mask_addresses;

/// An address's scheme, its user and password, and its host.
static CREDENTIALS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(https?://)[^/\s]+@([^/\s@]+)").expect("the pattern is valid"));

/// What one file resolved to on one kind of machine.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pins {
    /// The file, as the recipe names it.
    pub file: String,
    pub platform: String,
    /// Stands for what the file said.
    pub digest: String,
    /// Each is `NAME=VERSION=BUILD`, and then its checksum.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conda: Vec<String>,
    /// Each is a line of a requirements file, with its hashes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pip: Vec<String>,
}

fn hashes_in(line: &str) -> impl Iterator<Item = &str> {
    line.split("--hash")
        .skip(1)
        .filter_map(|rest| rest.trim_start_matches('=').split_whitespace().next())
}

impl Pins {
    /// Takes the lines that the resolver wrote for the requirements `wanted`.
    pub(super) fn take_pip(&mut self, resolved: &str, wanted: &[String]) {
        for line in resolved.replace("\\\n", " ").lines().map(str::trim) {
            // What lies on this machine is named by the file itself.
            if !line.starts_with(|c: char| c.is_ascii_alphanumeric()) || line.contains("file:") {
                continue;
            }
            let package = line.split(" --hash").next().unwrap_or(line).trim();
            let same = wanted.iter().filter(|it| project_of(it) == project_of(package));
            let mut hashes = Vec::from_iter(same.flat_map(|it| hashes_in(it)));
            // The user's own hashes say more than the index's.
            if hashes.is_empty() {
                hashes.extend(hashes_in(line));
            }
            let mut pin = mask_addresses(&CREDENTIALS.replace_all(package, "$1$2")).into_owned();
            pin.extend(hashes.iter().map(|hash| format!(" --hash={hash}")));
            self.pip.push(pin);
        }
    }

    /// The lines for pip, with the credentials that `wanted` has for their addresses.
    pub(super) fn pip_lines(&self, wanted: &[String]) -> Vec<String> {
        let words = wanted.iter().flat_map(|line| line.split_whitespace());
        let addresses = Vec::from_iter(words.filter(|word| word.contains("://")));
        let restore = |pin: &String| {
            let mut line = pin.clone();
            for written in &addresses {
                let bare = CREDENTIALS.replace_all(written, "$1$2");
                line = line.replace(&*mask_addresses(&bare), &bare);
                if let Some(found) = CREDENTIALS.captures(written) {
                    line = line.replace(
                        &format!("{}{}/", &found[1], &found[2]),
                        &format!("{}/", &found[0]),
                    );
                }
            }
            line
        };
        self.pip.iter().map(restore).collect()
    }

    /// Each version alone, for a resolver to prefer.
    pub(super) fn pip_versions(&self) -> Vec<String> {
        let first = self.pip.iter().filter_map(|line| line.split_whitespace().next());
        first.filter(|it| it.contains("==")).map(str::to_owned).collect()
    }

    pub(super) fn conda_specs(&self) -> impl Iterator<Item = &str> {
        self.conda.iter().filter_map(|line| line.split_whitespace().next())
    }

    /// The first of the `installed` conda packages that is not the one that was pinned.
    pub(super) fn stranger<'i>(&self, installed: &'i [String]) -> Option<&'i String> {
        // Some tools note no checksum of a package from an explicit list.
        let is_same =
            |a: &str, b: &str| a == b || a.split_once(' ').is_some_and(|(spec, _)| spec == b);
        installed
            .iter()
            .find(|it| !self.conda.iter().any(|pin| is_same(pin, it) || is_same(it, pin)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pin_has_no_credentials_and_gets_them_back_from_the_file() {
        let wanted = ["a @ git+https://me:pw@h/a.git@main", "b @ https://i/b.whl?token=abc123"]
            .map(String::from);
        let resolved = "a @ git+https://me:pw@h/a.git@0f\nb @ https://i/b.whl?token=abc123 \\\n    --hash=sha256:11\n-e file:///c\n";
        let mut pins = Pins::default();
        pins.take_pip(resolved, &wanted);
        assert_eq!(
            pins.pip,
            ["a @ git+https://h/a.git@0f", "b @ https://i/b.whl?token=*** --hash=sha256:11"]
        );
        let expected = [
            "a @ git+https://me:pw@h/a.git@0f",
            "b @ https://i/b.whl?token=abc123 --hash=sha256:11",
        ];
        assert_eq!(pins.pip_lines(&wanted), expected);
    }

    #[test]
    fn the_users_hashes_stand() {
        let mut pins = Pins::default();
        pins.take_pip("a-b==1 \\\n  --hash=sha256:11\n", &["A_B==1 --hash sha256:22".into()]);
        assert_eq!(pins.pip, ["a-b==1 --hash=sha256:22"]);
    }
}
