//! A job's `pack`: whether its runs share one Slurm job, and how.

use serde::{Deserialize, Deserializer};

use super::Scalar;

/// How the runs of a job share their nodes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Pack {
    #[default]
    No,
    InTurn,
    SideBySide,
}

const SIDE_BY_SIDE: &str = "side-by-side";

impl<'de> Deserialize<'de> for Pack {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match Scalar::deserialize(from)?.to_string().as_str() {
            "false" => Ok(Self::No),
            "true" => Ok(Self::InTurn),
            SIDE_BY_SIDE => Ok(Self::SideBySide),
            other => Err(serde::de::Error::custom(format!(
                "`pack` is true, false or \"{SIDE_BY_SIDE}\", not `{other}`"
            ))),
        }
    }
}

impl schemars::JsonSchema for Pack {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Pack".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "anyOf": [{ "type": "boolean" }, { "enum": [SIDE_BY_SIDE] }] })
    }
}
