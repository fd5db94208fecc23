//! What a `.def` file takes from the host, so that a change there makes a new image.

use std::path::{Path, PathBuf};

use crate::host::glob;

/// The sources of `%files`, and a base image that is a file or a folder.
pub fn sources(text: &str, folder: &Path) -> Vec<PathBuf> {
    let mut section = String::new();
    let mut written = Vec::new();
    for line in text.lines().map(str::trim).filter(|line| !line.starts_with('#')) {
        let words = shlex::split(line).unwrap_or_default();
        let header = line.split_once(':').map(|(key, value)| (key.to_lowercase(), value.trim()));
        match (words.first(), header) {
            // `%files from STAGE` copies from another stage.
            (Some(name), _) if name.starts_with('%') => {
                let is_of_stage = words.get(1).is_some_and(|word| word == "from");
                section = if is_of_stage { line.into() } else { name.to_lowercase() };
            }
            (_, Some((key, _))) if key == "bootstrap" => section.clear(),
            (_, Some((key, base))) if key == "from" && section.is_empty() => {
                written.push(base.to_owned())
            }
            (Some(source), _) if ["%files", "%appfiles"].contains(&&*section) => {
                written.push(source.clone())
            }
            _ => {}
        }
    }
    written.iter().flat_map(|source| glob::matching(&folder.join(source))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hosts_files_are_sources() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["base.sif", "a.c", "b.c", "two words", "built", "make"] {
            std::fs::write(folder.path().join(name), "").unwrap();
        }
        let text = "Bootstrap: docker\r\nFrom: gcc:14\r\n%files # code\r\n *.c /src\r\n # built\r\n\
                    \"two words\" /w\r\n%post\r\nmake\r\nBootstrap: localimage\r\nFrom: base.sif\r\n\
                    %files from first\r\nbuilt /bin\r\n";
        let expected = ["a.c", "b.c", "two words", "base.sif"].map(|it| folder.path().join(it));
        assert_eq!(sources(text, folder.path()), expected);
    }
}
