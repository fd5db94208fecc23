//! The harmless variables of a submission, which a later submission of the same run is given again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::host::{Environment, Names, secrets};
use crate::slurm::variable;

/// A longer value is not stored.
const LONGEST_KEPT: usize = 64 << 10;

/// The contents of `data/python-variables.toml`, which explains each key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VariableLists {
    kept: Names,
    of_one_job: Names,
    portable: Names,
    active: Names,
}

static LISTS: LazyLock<VariableLists> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/python-variables.toml"))
        .expect("the tests read this file")
});

/// What the shell that submitted a run had of the listed variables.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeptVariables {
    pub values: BTreeMap<String, String>,
    /// Those whose values could not be stored. A later submission takes them from its own shell.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub withheld: BTreeSet<String>,
    /// The shell's modules, whose folders are among the search paths.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub modules: Vec<String>,
}

fn is_among(list: &Names, name: &str) -> bool {
    list.iter().any(|it| it.strip_suffix('*').map_or(it == name, |it| name.starts_with(it)))
}

fn is_listed(name: &str) -> bool {
    is_among(&LISTS.kept, name)
        && !is_among(&LISTS.of_one_job, name)
        && secrets::mask_value(name, "a value") != secrets::MASK
}

/// Whether a virtual or conda environment is active in `shell`.
pub fn has_active_environment(shell: &Environment) -> bool {
    LISTS.active.iter().any(|name| shell.get(name).is_some())
}

impl KeptVariables {
    /// `modules` are those that `shell` has loaded.
    pub fn of(shell: &Environment, modules: Vec<String>) -> Self {
        let mut kept = Self { modules, ..Self::default() };
        for name in shell.names().filter(|name| is_listed(name)) {
            // A centre's folder for one job's temporary files has the job's id in its name.
            let is_of_job = |value: &str| {
                let mut numbers = value.split(|c: char| !c.is_ascii_digit());
                !name.ends_with("PATH")
                    && value.starts_with('/')
                    && numbers.any(|it| Some(it) == shell.get(variable::JOB_ID))
            };
            let has_login = |value: &str| value.contains("://") && value.contains('@');
            let is_fit = |value: &&str| {
                value.len() <= LONGEST_KEPT
                    && secrets::mask_value(name, value) == **value
                    && !has_login(value)
                    && !is_of_job(value)
            };
            match shell.raw(name).filter(is_fit) {
                Some(value) => drop(kept.values.insert(name.to_owned(), value.to_owned())),
                None => drop(kept.withheld.insert(name.to_owned())),
            }
        }
        kept
    }

    /// `shell` with each listed variable as it was, and without those that were unset.
    pub fn applied_to(&self, shell: &Environment) -> Environment {
        let mut restored = shell.without(|name| is_listed(name) && !self.withheld.contains(name));
        self.values.iter().for_each(|(name, value)| restored.set(name, value));
        restored
    }

    /// Only the settings that mean the same for another user on another machine.
    pub fn portable(&self) -> Self {
        let is_portable = |(name, value): &(String, String)| {
            is_listed(name) && is_among(&LISTS.portable, name) && !value.contains('/')
        };
        Self {
            values: self.values.clone().into_iter().filter(is_portable).collect(),
            ..Self::default()
        }
    }

    /// The names of the variables that `applied_to` changes.
    pub fn differing_in(&self, shell: &Environment) -> BTreeSet<String> {
        let restored = self.applied_to(shell);
        let names = shell.names().chain(restored.names());
        names.filter(|name| shell.raw(name) != restored.raw(name)).map(String::from).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(text: &str) -> Environment {
        text.split(' ').filter_map(|it| it.split_once('=')).collect()
    }

    #[test]
    fn only_harmless_values_are_kept_and_the_rest_comes_from_the_later_shell() {
        let then = shell(
            "PATH=/a/bin WANDB_MODE=offline NCCL_DEBUG= WANDB_API_KEY=k1 HF_TOKEN=t1 OTHER=1 \
             TORCH_HUB_TOKEN=abcdef TORCH_HOME=https://me:pw@a.example NCCL_COMM_ID=n1:1 \
             SLURM_JOB_ID=77 TRITON_CACHE_DIR=/tmp/job.77/triton",
        );
        let kept = KeptVariables::of(&then, Vec::new());
        assert_eq!(Vec::from_iter(kept.values.keys()), ["NCCL_DEBUG", "PATH", "WANDB_MODE"]);
        assert_eq!(kept.applied_to(&then), then);
        let later = shell("PATH=/b/bin VIRTUAL_ENV=/b HF_TOKEN=t2 TORCH_HOME=/c TORCH_HUB_TOKEN=x");
        let expected = "PATH=/a/bin WANDB_MODE=offline NCCL_DEBUG= HF_TOKEN=t2 TORCH_HOME=/c TORCH_HUB_TOKEN=x";
        assert_eq!(kept.applied_to(&later), shell(expected));
    }
}
