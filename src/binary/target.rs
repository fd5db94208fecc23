//! What a piece of GPU code was compiled for, and which GPUs run it.

use serde::Serialize;

use super::names::KNOWN_NAMES;
use crate::diagnostic::keywords;

keywords! {
    /// Whether GPU code is machine code, or PTX that the driver compiles at start-up.
    pub enum CodeKind as "kind of GPU code" {
        Native = "native",
        Ptx = "ptx",
    }
}

/// The GPU architecture and features that a piece of code was compiled for.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct GpuTarget {
    /// This key sorts `sm_90` before `sm_100`.
    #[serde(skip)]
    pub(super) order: (CodeKind, Option<u32>, usize),
    /// The architecture, such as `sm_75`, `sm_90a` or `gfx90a`.
    pub arch: String,
    pub kind: CodeKind,
    /// Settings that the GPU must have, such as `xnack-`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub features: Vec<String>,
    /// The version of the PTX language, which the driver must know.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ptx_version: Option<String>,
}

impl GpuTarget {
    /// Parses a name such as `gfx90a:xnack-`.
    pub fn new(name: &str, kind: CodeKind) -> Self {
        let mut parts = name.split(':').map(String::from);
        let arch = parts.next().unwrap_or_default();
        let order = (kind, capability(&arch).map(|(number, _)| number), arch.len());
        Self { order, arch, kind, features: parts.collect(), ptx_version: None }
    }

    pub fn backend(&self) -> Option<&'static str> {
        let known = [("sm_", "cuda"), ("gfx", "hip")];
        known.into_iter().find(|(start, _)| self.arch.starts_with(start)).map(|(_, name)| name)
    }

    pub fn runs_on(&self, gpu: &Self) -> bool {
        let (Some((code, suffix)), Some((device, _))) =
            (capability(&self.arch), capability(&gpu.arch))
        else {
            let members = KNOWN_NAMES.generic_targets.get(&self.arch);
            let contradicts = |own: &String| {
                let feature = own.trim_end_matches(['+', '-']);
                gpu.features.iter().any(|its| its != own && its.starts_with(feature))
            };
            return (self.arch == gpu.arch || members.is_some_and(|all| all.contains(&gpu.arch)))
                && !self.features.iter().any(contradicts);
        };
        match (suffix, self.kind) {
            ("a", _) => code == device,
            ("", CodeKind::Ptx) => code <= device,
            _ => code <= device && code / 10 == device / 10,
        }
    }
}

impl std::fmt::Display for GpuTarget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.arch)?;
        self.features.iter().try_for_each(|feature| write!(f, ":{feature}"))?;
        match self.kind {
            CodeKind::Native => Ok(()),
            CodeKind::Ptx => f.write_str(" PTX"),
        }
    }
}

/// Splits an NVIDIA architecture such as `sm_90a` into 90 and "a".
fn capability(arch: &str) -> Option<(u32, &str)> {
    let rest = arch.strip_prefix("sm_")?;
    let digits = rest.trim_end_matches(char::is_alphabetic);
    Some((digits.parse().ok()?, &rest[digits.len()..]))
}

#[cfg(test)]
mod tests {
    use super::CodeKind::{Native, Ptx};
    use super::*;

    #[test]
    fn code_runs_where_the_vendors_say() {
        let gpus =
            "sm_75 sm_80 sm_86 sm_90 sm_100 sm_103 sm_120 gfx908 gfx90a gfx90a:xnack+ gfx942";
        for (code, kind, expected) in [
            ("sm_80", Native, "sm_80 sm_86"),
            ("sm_86", Native, "sm_86"),
            ("sm_90", Ptx, "sm_90 sm_100 sm_103 sm_120"),
            ("sm_90a", Ptx, "sm_90"),
            ("sm_100a", Native, "sm_100"),
            ("sm_100f", Ptx, "sm_100 sm_103"),
            ("gfx90a", Native, "gfx90a gfx90a:xnack+"),
            ("gfx90a:sramecc+:xnack-", Native, "gfx90a"),
            ("gfx9-4-generic", Native, "gfx942"),
            ("gfx9-generic", Native, ""),
        ] {
            let runs =
                |gpu: &&str| GpuTarget::new(code, kind).runs_on(&GpuTarget::new(gpu, Native));
            assert_eq!(gpus.split(' ').filter(runs).collect::<Vec<_>>().join(" "), expected);
        }
    }
}
