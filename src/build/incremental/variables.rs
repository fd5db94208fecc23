//! The variables that a build may have read. Reading one is no system call, so they are known by
//! their names in the files that it read.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

use super::BUILD_TOOLS;

/// The table `variables` of `data/builds.toml`.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct VariablePatterns {
    uses: Vec<String>,
    uses_in_programs: Vec<String>,
    packages: String,
    package_endings: Vec<String>,
    of_tools: Vec<String>,
    passing: String,
}

fn compile(pattern: impl AsRef<str>) -> Regex {
    RegexBuilder::new(pattern.as_ref()).unicode(false).build().expect("the tests use it")
}

/// Whether a variable differs from one login or node to the next, and leaves a build as it is.
pub fn is_volatile(name: &str) -> bool {
    static VOLATILE: LazyLock<Regex> = LazyLock::new(|| compile(&BUILD_TOOLS.variables.passing));
    VOLATILE.is_match(name.as_bytes())
}

/// The variables that `texts` name, and those that the tools read by themselves. With
/// `in_programs`, also those that a program compiled from them would read.
pub fn named_in(texts: impl Iterator<Item = Vec<u8>>, in_programs: bool) -> BTreeSet<String> {
    let known = &BUILD_TOOLS.variables;
    let uses = known.uses.iter().chain(known.uses_in_programs.iter().filter(|_| in_programs));
    let (uses, packages) = (Vec::from_iter(uses.map(compile)), compile(&known.packages));
    let mut names = BTreeSet::from_iter(known.of_tools.iter().cloned());
    for text in texts.filter(|text| !text.iter().take(8000).any(|byte| *byte == 0)) {
        let found = |pattern: &Regex| -> Vec<String> {
            let all = pattern.captures_iter(&text);
            all.map(|found| String::from_utf8_lossy(&found[1]).into_owned()).collect()
        };
        names.extend(uses.iter().flat_map(found));
        for name in found(&packages).into_iter().flat_map(|name| [name.to_uppercase(), name]) {
            names.extend(known.package_endings.iter().map(|ending| format!("{name}{ending}")));
        }
    }
    names.retain(|name| !is_volatile(name));
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_is_found_in_each_language_of_a_build() {
        let text = "ifdef A1\nX = $(A2) ${A3} $A4 $HOME\n$ENV{A5} find_package(Pkg)\n\
                    os.environ.get('A6') #ifdef NO1\ngetenv(\"RUN\")";
        let names = named_in([text.into()].into_iter(), false);
        for name in ["A1", "A2", "A3", "A4", "A5", "A6", "Pkg_ROOT", "PKG_ROOT", "CPATH"] {
            assert!(names.contains(name), "{name}");
        }
        assert!(["HOME", "NO1", "RUN"].iter().all(|name| !names.contains(*name)));
        assert!(named_in([text.into()].into_iter(), true).contains("RUN"));
    }
}
