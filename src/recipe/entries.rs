//! The entries of a job's `inputs`, `templates` and `data`.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};

/// A file, a folder or a pattern that a job takes, and the name that it gets.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InputEntry {
    pub from: String,
    /// Its path in the run's folder, where that is not its own name.
    #[serde(deserialize_with = "required")]
    pub to: Option<String>,
}

fn required<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    String::deserialize(deserializer).map(Some)
}

/// A list of entries. A single one may be written without the list around it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Entries(Vec<InputEntry>);

impl std::ops::Deref for Entries {
    type Target = [InputEntry];

    fn deref(&self) -> &[InputEntry] {
        &self.0
    }
}

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EntriesVisitor)
    }
}

struct EntriesVisitor;

impl<'de> Visitor<'de> for EntriesVisitor {
    type Value = Entries;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a path in quotes, `{ from = \"a.in\", to = \"b.in\" }`, or a list of those")
    }

    fn visit_str<E>(self, from: &str) -> Result<Entries, E> {
        Ok(Entries(vec![InputEntry { from: from.to_owned(), to: None }]))
    }

    fn visit_map<A: MapAccess<'de>>(self, keys: A) -> Result<Entries, A::Error> {
        InputEntry::deserialize(MapAccessDeserializer::new(keys)).map(|entry| Entries(vec![entry]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Entries, A::Error> {
        let lists: Vec<Entries> =
            std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>()?;
        Ok(Entries(lists.into_iter().flat_map(|list| list.0).collect()))
    }
}

impl schemars::JsonSchema for Entries {
    fn schema_name() -> Cow<'static, str> {
        "Entries".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let keys = serde_json::json!({ "from": { "type": "string" }, "to": { "type": "string" } });
        schemars::json_schema!({
            "type": ["string", "object", "array"],
            "properties": keys, "required": ["from", "to"], "additionalProperties": false,
            "items": {
                "type": ["string", "object"],
                "properties": keys, "required": ["from", "to"], "additionalProperties": false,
            },
        })
    }
}
