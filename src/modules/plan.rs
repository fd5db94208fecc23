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

/// The modules that a build or a job asks for, and what it starts from.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ModuleList {
    /// The subcommand of `module` that clears the environment first. Without one, what is loaded stays.
    pub reset: Option<&'static str>,
    /// Modules that the caller's shell had loaded, and that a job inherits from it.
    pub inherited: Vec<String>,
    /// The modules to load, in order. An entry `-NAME` unloads one.
    pub names: Vec<String>,
    /// The `names` that only a shipped profile asks for. A version among them that is gone gives way to the default.
    pub shipped: Vec<String>,
}

/// The name without its version: `gcc` for `gcc/13.2.0`.
pub fn family(name: &str) -> &str {
    name.rsplit_once('/').map_or(name, |(family, _)| family)
}

/// The name without an ending that only asks for the default version.
pub(super) fn stem(name: &str) -> &str {
    name.trim_end_matches("/default").trim_end_matches("/latest").trim_end_matches('/')
}

pub fn is_versioned(module: &str) -> bool {
    module.rsplit_once('/').is_some_and(|(_, last)| last.starts_with(|c: char| c.is_ascii_digit()))
}

/// Some centres name each year's software stack by the year alone.
pub(super) fn is_year(module: &str) -> bool {
    module.len() == 4 && module.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether the names differ only in a last part that is a word. They may be two modules, as `devel/cmake`
/// and `devel/cuda`, or two versions, as `partition/C` and `partition/G`. Only loading tells which.
fn are_siblings(one: &str, other: &str) -> bool {
    let has_word_below = |name: &str| name.contains('/') && !is_versioned(name);
    one != other && family(one) == family(other) && has_word_below(one) && has_word_below(other)
}

impl ModuleList {
    /// Adds modules. Another version of one already listed takes its place in the order.
    pub fn add<'a>(&mut self, entries: impl IntoIterator<Item = &'a String>) {
        for name in entries.into_iter().flat_map(|entry| entry.split_whitespace()) {
            let is_same = |listed: &str| {
                (family(listed) == family(name) && !are_siblings(listed, name))
                    || (is_year(listed) && is_year(name))
                    || listed == family(name)
                    || name == family(listed)
            };
            match self.names.iter_mut().find(|listed| is_same(listed)) {
                Some(listed) if name != family(listed) => name.clone_into(listed),
                Some(_) => {}
                None => self.names.push(name.to_owned()),
            }
        }
    }

    /// Adds modules that the user asks for, whose versions must be exactly those.
    pub fn add_exact(&mut self, entries: &[String]) {
        self.add(entries);
        let exact = Vec::from_iter(entries.iter().flat_map(|entry| entry.split_whitespace()));
        self.shipped.retain(|name| self.names.contains(name) && !exact.contains(&name.as_str()));
    }

    /// Takes the version among `loaded` for each module whose version is left open.
    pub fn pin(&mut self, loaded: &[String]) {
        let is_open = |name: &&String| !is_versioned(name) || self.shipped.contains(name);
        let version_of = |name: &String| {
            let module = if is_versioned(name) { family(name) } else { stem(name) };
            loaded.iter().find(|it| is_versioned(it) && family(it) == module).cloned()
        };
        self.add_exact(&Vec::from_iter(self.names.iter().filter(is_open).filter_map(version_of)));
    }

    /// Whether the default version may take the place of `name`.
    fn has_fallback(&self, name: &str) -> bool {
        is_versioned(name) && self.shipped.iter().any(|shipped| shipped == name)
    }

    /// Whether the lines of `loading` may load other versions than the list names.
    pub fn may_fall_back(&self) -> bool {
        self.names.iter().any(|name| self.has_fallback(name))
    }

    /// Returns the list as it is if siblings are versions of one module, and the names that replace
    /// others.
    pub(super) fn with_siblings_replaced(&self) -> (Self, Vec<&String>) {
        let (mut names, mut replacing) = (Vec::<String>::new(), Vec::new());
        for name in &self.names {
            match names.iter_mut().find(|listed| are_siblings(listed, name)) {
                Some(listed) => {
                    listed.clone_from(name);
                    replacing.push(name);
                }
                None => names.push(name.clone()),
            }
        }
        (Self { names, ..self.clone() }, replacing)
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
            let remark = "sticky modules stay, which can count as an error";
            lines += &format!("module {reset} || true # {remark}\n");
        }
        for name in &self.inherited {
            let (pattern, name) = (quote(&format!(":{name}:")).into_owned(), quote(name));
            lines +=
                &format!("[[ :${{LOADEDMODULES:-}}: == *{pattern}* ]] || module load {name}\n");
        }
        for name in &self.names {
            lines += &match name.strip_prefix('-') {
                Some(unwanted) => format!("module unload {}\n", quote(unwanted)),
                None if self.has_fallback(name) => format!(
                    "module load {} 2>/dev/null || {{ echo {} >&2; module load {}; }}\n",
                    quote(name),
                    quote(&format!("sortie: taking the default version in place of {name}")),
                    quote(family(name))
                ),
                None => format!("module load {}\n", quote(name)),
            };
        }
        lines
    }

    /// The lines that exit unless each module is loaded, since `module` can succeed after loading
    /// another. With `are_untried`, a name may give only the start of a version, as `rocm/6.3` does of
    /// `rocm/6.3.4`.
    pub fn confirmation(&self, are_untried: bool) -> String {
        let (plan, ends) = match are_untried {
            true => (&self.with_siblings_replaced().0, "[:/.-]"),
            false => (self, "[:/]"),
        };
        let least = |name| if self.has_fallback(name) { family(name) } else { stem(name) };
        let wanted: Vec<&str> = plan.wanted().map(|name| least(name)).collect();
        if wanted.is_empty() {
            return String::new();
        }
        format!(
            r#"wanted_modules=({})
for wanted in "${{wanted_modules[@]}}"; do
    if [[ :${{LOADEDMODULES:-}}: != *":$wanted"{ends}* ]]; then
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
        let mut plan = ModuleList::default();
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
