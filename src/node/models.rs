//! The table of GPU models, from `data/gpus.toml`.

use std::sync::LazyLock;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::diagnostic::keywords;
use crate::shape::Memory;

keywords! {
    /// How a program reaches its GPUs.
    pub enum Backend as "backend" {
        Cuda = "cuda",
        Hip = "hip",
        Sycl = "sycl",
        Cpu = "cpu",
    }
}

keywords! {
    /// The maker of a GPU.
    pub enum Vendor as "vendor" {
        Nvidia = "nvidia",
        Amd = "amd",
        Intel = "intel",
    }
}

keywords! {
    /// The speed of double precision beside single precision.
    pub enum Fp64 as "FP64 class" {
        Full = "full",
        Reduced = "reduced",
    }
}

/// A model of GPU, as `data/gpus.toml` describes it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuModel {
    pub name: String,
    pub title: String,
    #[serde(default)]
    pub aliases: Vec<String>,
    pub vendor: Vendor,
    /// The compiler's target, such as `sm_75` or `gfx90a`.
    pub arch: String,
    /// What follows `Kokkos_ARCH_`.
    pub kokkos: String,
    /// The memory of the model's smallest variant.
    pub memory: Option<Memory>,
    pub fp64: Option<Fp64>,
    /// The variables that programs on this model need.
    #[serde(default, skip_serializing)]
    pub env: IndexMap<String, String>,
}

/// No model's name spans more words than this, as in `RTX 6000 Ada`.
const MOST_WORDS: usize = 3;

impl GpuModel {
    pub fn all() -> &'static [Self] {
        #[derive(Deserialize)]
        struct ModelFile {
            gpu: Vec<GpuModel>,
        }
        static TABLE: LazyLock<ModelFile> = LazyLock::new(|| {
            toml::from_str(include_str!("../../data/gpus.toml")).expect("a test reads this table")
        });
        &TABLE.gpu
    }

    /// Finds a model by its exact name or alias, ignoring letter case and punctuation.
    pub fn named(name: &str) -> Option<&'static Self> {
        let name = words(name).concat();
        Self::all().iter().find(|model| model.names().any(|known| known == name))
    }

    /// Finds a model within a gres type or a product name, such as `nvidia_a100-sxm4-80gb`.
    pub fn find(text: &str) -> Option<&'static Self> {
        if let Some(model) = Self::all().iter().find(|it| it.names().any(|name| name == text)) {
            return Some(model);
        }
        let words = words(text);
        let phrases = || {
            (1..=MOST_WORDS).rev().flat_map(|length| words.windows(length)).map(<[String]>::concat)
        };
        // `v100s` and `h100nvl` are variants, but `a1000` is not an `a100`.
        let is_variant = |phrase: &str, name: &str| {
            phrase.strip_prefix(name).is_some_and(|rest| rest.starts_with(char::is_alphabetic))
        };
        phrases().find_map(|phrase| Self::named(&phrase)).or_else(|| {
            phrases().find_map(|phrase| {
                let mut models = Self::all().iter();
                models.rfind(|model| model.names().any(|name| is_variant(&phrase, name)))
            })
        })
    }

    /// The backend of the vendor's own toolkit.
    pub fn backend(&self) -> Backend {
        match self.vendor {
            Vendor::Nvidia => Backend::Cuda,
            Vendor::Amd => Backend::Hip,
            Vendor::Intel => Backend::Sycl,
        }
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name).chain(&self.aliases).map(String::as_str)
    }
}

fn words(text: &str) -> Vec<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_ascii_lowercase).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_model_in_what_clusters_call_it() {
        for (text, name) in [
            ("MI250", "mi250x"),
            ("rtx6k", "rtx6000"),
            ("nvidia_a100-sxm4-80gb", "a100"),
            ("a100_3g.20gb", "a100"),
            ("NVIDIA GeForce RTX 2080 Ti", "2080ti"),
            ("nvidia_rtx_6000_ada_generation", "rtx6000ada"),
            ("tesla_v100s-pcie-32gb", "v100"),
            ("L40S", "l40s"),
            ("h100nvl", "h100"),
            ("nvidia_gh200_120gb", "gh200"),
        ] {
            assert_eq!(GpuModel::find(text).map(|model| model.name.as_str()), Some(name), "{text}");
        }
        for text in ["", "gpu", "ampere", "rtx_a1000", "t400", "1g.5gb"] {
            assert_eq!(GpuModel::find(text), None, "{text}");
        }
    }

    #[test]
    fn each_name_finds_its_own_model() {
        for model in GpuModel::all() {
            for name in model.names() {
                assert_eq!(GpuModel::named(name), Some(model), "{name}");
            }
        }
    }
}
