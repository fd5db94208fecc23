//! Values that may be written as text, a number, a boolean or a list of them.

use std::fmt;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::diagnostic::text::shortened;
use crate::host::shell::is_variable_name;

/// Text, a number, true or false, or a list of those.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected text, a number, true or false, or a list of those")]
pub enum Scalar {
    Boolean(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<Scalar>),
}

impl Scalar {
    /// The most characters of a value in a message.
    pub const BRIEF: usize = 100;

    /// The items of a list, or the value alone.
    pub fn items(&self) -> &[Self] {
        match self {
            Self::List(items) => items,
            single => std::slice::from_ref(single),
        }
    }

    /// The value for a message, with a long list or text cut short.
    pub fn brief(&self) -> String {
        let whole = self.to_string();
        let brief = shortened(&whole, Self::BRIEF);
        match self {
            Self::List(items) if brief != whole => format!("{brief} ({} values)", items.len()),
            _ => brief,
        }
    }

    pub fn as_f64(&self) -> Option<f64> {
        match self {
            Self::Integer(number) => Some(*number as f64),
            Self::Float(number) => Some(*number),
            _ => None,
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Boolean(value) => write!(f, "{value}"),
            Self::Integer(number) => write!(f, "{number}"),
            // Debug keeps the point of `1.0` and writes very small numbers with an exponent.
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Text(text) => f.write_str(text),
            Self::List(items) => {
                f.write_str(&items.iter().map(Self::to_string).collect::<Vec<_>>().join(" "))
            }
        }
    }
}

/// Environment variables, in the order written.
#[derive(Debug, Clone, Default, PartialEq, Serialize, JsonSchema)]
pub struct Variables(pub IndexMap<String, Scalar>);

impl<'de> Deserialize<'de> for Variables {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let variables = IndexMap::<String, Scalar>::deserialize(deserializer)?;
        match variables.keys().find(|name| !is_variable_name(name)) {
            Some(name) => Err(serde::de::Error::custom(format!(
                "`{name}` cannot name a variable; hint: use letters, digits and `_`, and start with a letter"
            ))),
            None => Ok(Self(variables)),
        }
    }
}
