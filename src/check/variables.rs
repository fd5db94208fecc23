//! `data/variables.toml`: the variables of Slurm and of libraries, and which of them a name may mean.

use std::sync::LazyLock;

use indexmap::IndexMap;
use serde::Deserialize;

use crate::host::Names;

pub static VARIABLES: LazyLock<KnownVariables> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/variables.toml")).expect("the tests read this file")
});

/// The contents of `data/variables.toml`, whose comments explain each key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownVariables {
    pub libraries: IndexMap<String, Names>,
    pub also_real: Names,
    pub slurm: Names,
    pub slurm_others: Names,
    pub in_steps: Names,
    pub set_by: IndexMap<String, Names>,
    pub other_schedulers: IndexMap<String, String>,
}

impl KnownVariables {
    /// The library that reads the variable `name`.
    pub fn library_of(&self, name: &str) -> Option<&str> {
        let mut libraries = self.libraries.iter();
        libraries.find(|(_, names)| names.iter().any(|it| it == name)).map(|(it, _)| it.as_str())
    }

    /// The library's variable that `name` is a misspelling of.
    pub fn meant_by(&self, name: &str) -> Option<&str> {
        let is_real = self.library_of(name).is_some() || self.also_real.has(name);
        meant_among(name, self.libraries.values().flat_map(Names::iter)).filter(|_| !is_real)
    }
}

pub fn meant_among<'k>(name: &str, known: impl Iterator<Item = &'k str>) -> Option<&'k str> {
    known.filter(|it| is_near_miss(name, it)).min_by_key(|it| strsim::osa_distance(name, it))
}

/// Whether `name` differs from `known` only by a slip: a letter or two, its case, its underscores, the
/// order of its parts, or one part that is left out.
fn is_near_miss(name: &str, known: &str) -> bool {
    if name == known || name.len() < 6 || name.len().abs_diff(known.len()) > 12 {
        return false;
    }
    let (name, known) = (name.to_ascii_uppercase(), known.to_ascii_uppercase());
    let [mut own, mut others] = [&name, &known].map(|it| Vec::from_iter(it.split('_')));
    let has_same_start = own[0] == others[0];
    let lacks_a_part = has_same_start
        && own.len() + 1 == others.len()
        && (1..others.len()).any(|at| {
            own[..at] == others[..at]
                && own[at..] == others[at + 1..]
                && (own.len() > 2 || own.last() == Some(&"THREADS"))
        });
    // Libraries copy each other's names under a first letter of their own, and digits tell versions apart.
    let letters = |text: &str| text.replace(|c: char| !c.is_ascii_alphabetic(), "");
    let is_slip = name.bytes().next() == known.bytes().next()
        && letters(&name) != letters(&known)
        && strsim::osa_distance(&name, &known)
            <= 1 + usize::from(has_same_start && known.len() >= 15);
    let is_joined = own.concat() == others.concat();
    own.sort_unstable();
    others.sort_unstable();
    lacks_a_part || is_slip || is_joined || own == others
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_near_miss_is_taken_for_a_misspelling() {
        for (name, meant) in [
            ("MIOPEN_USER_DB", "MIOPEN_USER_DB_PATH"),
            ("CUDA_VISIBLE_DEVICE", "CUDA_VISIBLE_DEVICES"),
            ("NCCL_SOCKET_NAME", "NCCL_SOCKET_IFNAME"),
            ("NCCL_DISABLE_P2P", "NCCL_P2P_DISABLE"),
            ("OPM_NUM_THREADS", "OMP_NUM_THREADS"),
            ("omp_num_threads", "OMP_NUM_THREADS"),
            ("APPTAINER_CACHE_DIR", "APPTAINER_CACHEDIR"),
        ] {
            assert_eq!(VARIABLES.meant_by(name), Some(meant));
        }
        let others = "NUM_THREADS GOMP_NUM_THREADS NCCL_IB_SL HCCL_DEBUG CUDA_HOME NCCL_TIMEOUT UCC_TLS NCCL_NEW_THING é_";
        assert_eq!(others.split(' ').find_map(|name| VARIABLES.meant_by(name)), None);
    }
}
