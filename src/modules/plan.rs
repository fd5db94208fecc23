//! A list of modules as lines of bash.

use crate::host::shell::{join, quote};

/// `module` is a shell function, which a batch job or a non-login shell may lack.
pub(super) const FIND_MODULE: &str = r#"if ! type module &>/dev/null; then
    if [[ -n ${LMOD_CMD:-${MODULES_CMD:-}} ]]; then
        module() { eval "$("${LMOD_CMD:-$MODULES_CMD}" bash "$@")"; }
    else
        # shellcheck source=/dev/null
        for setup in /etc/profile.d/*{lmod,modules}*.sh; do [[ ! -r $setup ]] || source "$setup" || true; done
    fi
fi
"#;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Plan {
    /// The subcommand that gives a known start. Without one, what is loaded stays.
    pub reset: Option<&'static str>,
    /// Modules that the caller's shell had loaded, and that a job inherits from it.
    pub inherited: Vec<String>,
    /// In order. `-NAME` unloads.
    pub names: Vec<String>,
}

/// `gcc` of `gcc/13.2.0`.
pub fn family(name: &str) -> &str {
    name.rsplit_once('/').map_or(name, |(family, _)| family)
}

impl Plan {
    /// Adds modules. Another version of one already listed takes its place in the order.
    pub fn add<'a>(&mut self, entries: impl IntoIterator<Item = &'a String>) {
        for name in entries.into_iter().flat_map(|entry| entry.split_whitespace()) {
            match self.names.iter_mut().find(|listed| family(listed) == family(name)) {
                Some(listed) if name.contains('/') => name.clone_into(listed),
                Some(_) => {}
                None => self.names.push(name.to_owned()),
            }
        }
    }

    pub fn changes_nothing(&self) -> bool {
        self.reset.is_none() && self.names.is_empty()
    }

    /// The modules that must be loaded in the end.
    pub fn wanted(&self) -> impl Iterator<Item = &String> {
        let is_unloaded = |name: &str| {
            let mut unloads = self.names.iter().filter_map(|other| other.strip_prefix('-'));
            unloads.any(|unloaded| unloaded == name || unloaded == family(name))
        };
        let loads = self.inherited.iter().chain(&self.names);
        loads.filter(move |name| !name.starts_with('-') && !is_unloaded(name))
    }

    /// The lines that load the modules. They never exit, so they suit a person's own shell.
    pub fn loading(&self) -> String {
        if self.changes_nothing() && self.inherited.is_empty() {
            return String::new();
        }
        let mut lines = FIND_MODULE.to_owned();
        if let Some(reset) = self.reset {
            lines += &format!(
                "module {reset} || true # sticky modules stay, which can count as an error\n"
            );
        }
        for name in &self.inherited {
            let pattern = quote(&format!(":{name}:")).into_owned();
            lines += &format!(
                "[[ :${{LOADEDMODULES:-}}: == *{pattern}* ]] || module load {}\n",
                quote(name)
            );
        }
        for name in &self.names {
            lines += &match name.strip_prefix('-') {
                Some(unwanted) => format!("module unload {}\n", quote(unwanted)),
                None => format!("module load {}\n", quote(name)),
            };
        }
        lines
    }

    /// The lines that exit unless each module is loaded, since `module` can succeed after loading another.
    pub fn confirmation(&self) -> String {
        let wanted: Vec<&String> = self.wanted().collect();
        if wanted.is_empty() {
            return String::new();
        }
        format!(
            r#"wanted_modules=({})
for wanted in "${{wanted_modules[@]}}"; do
    if [[ :${{LOADEDMODULES:-}}: != *":$wanted"[:/]* ]]; then
        echo "sortie: module $wanted is not among those loaded: ${{LOADEDMODULES:-none}}" >&2
        exit 1
    fi
done
"#,
            join(wanted)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_version_keeps_the_earlier_place() {
        let mut plan = Plan::default();
        plan.add(&[
            "gcc/13 cuda/12".into(),
            "mpi".into(),
            "gcc/12".into(),
            "cuda".into(),
            "-mpi".into(),
        ]);
        assert_eq!(plan.names, ["gcc/12", "cuda/12", "mpi", "-mpi"]);
        assert_eq!(plan.wanted().collect::<Vec<_>>(), ["gcc/12", "cuda/12"]);
    }
}
