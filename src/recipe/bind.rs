//! A job's `bind`: who decides where its ranks run.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer};

use super::Scalar;
use crate::diagnostic::{Error, Result};
use crate::node::CpuSet;

/// Who binds a job's ranks to cores and GPUs.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Bind {
    /// `sortie bind` plans the placement, in each rank.
    #[default]
    Auto,
    Slurm,
    None,
    /// The CPUs of each local rank in turn.
    Cores(Vec<CpuSet>),
}

const WORDS: [(&str, Bind); 3] =
    [("auto", Bind::Auto), ("slurm", Bind::Slurm), ("none", Bind::None)];

impl FromStr for Bind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if text.starts_with(|c: char| c.is_ascii_digit()) {
            let text = text.replace(", ", ",");
            let lists: Vec<CpuSet> =
                text.split_whitespace().map(str::parse).collect::<Result<_>>()?;
            if lists.iter().any(CpuSet::is_empty) {
                return Err(
                    Error::new("a core list is empty").hint("give each rank at least one CPU")
                );
            }
            return Ok(Self::Cores(lists));
        }
        let found = WORDS.into_iter().find(|(word, _)| text.eq_ignore_ascii_case(word));
        found.map(|(_, bind)| bind).ok_or_else(|| {
            Error::unknown("binding", text, WORDS.map(|(word, _)| word))
                .hint(r#"or give the CPUs of each rank on a node, as in ["0-7", "8-15"]"#)
        })
    }
}

impl fmt::Display for Bind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cores(lists) => {
                f.write_str(&lists.iter().map(CpuSet::to_string).collect::<Vec<_>>().join(" "))
            }
            named => WORDS
                .iter()
                .filter(|(_, bind)| bind == named)
                .try_for_each(|(word, _)| f.write_str(word)),
        }
    }
}

impl<'de> Deserialize<'de> for Bind {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        // A rank's own list may be written as `[0, 1, 2]`.
        let list = |item: &Scalar| {
            item.items().iter().map(Scalar::to_string).collect::<Vec<_>>().join(",")
        };
        let lists: Vec<String> = Scalar::deserialize(from)?.items().iter().map(list).collect();
        lists.join(" ").parse().map_err(serde::de::Error::custom)
    }
}

impl schemars::JsonSchema for Bind {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Bind".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": ["string", "integer", "array"], "examples": WORDS.map(|(word, _)| word) })
    }
}
