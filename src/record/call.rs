//! What a call of `run` gave beside the recipe. With the recipe, it is all that plans the run again.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::host::secrets;
use crate::shape::Shape;

/// What one call said of one job. The runs of that job share it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Call {
    /// The recipe's folder.
    pub root: PathBuf,
    /// The folder that the call was typed in.
    pub folder: PathBuf,
    /// The call named this job, and not only one that depends on it.
    pub is_named: bool,
    /// The call named no job, and `arguments` are the command.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_command: bool,
    /// The flags of the shape that reached this job.
    #[serde(serialize_with = "given_keys")]
    pub shape: Shape,
    /// Those of `--module`, which a stored shape does not hold.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub modules: Vec<String>,
    /// The keys of `--vary` and `--container`. The run's point has their values.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub varied: Vec<String>,
    /// The words after `--`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub arguments: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profiler: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub profiled_ranks: Vec<String>,
    /// The job got the call's own standard input.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_stdin: bool,
    /// A secret was masked here, so this is no longer all that was typed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_masked: bool,
}

/// The run that another one repeats.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Original {
    pub id: String,
    /// The archive that it came from, unless it is one of the user's own.
    pub archive: Option<PathBuf>,
}

fn given_keys<S: serde::Serializer>(shape: &Shape, to: S) -> Result<S::Ok, S::Error> {
    let mut value = serde_json::to_value(shape).map_err(serde::ser::Error::custom)?;
    if let Some(keys) = value.as_object_mut() {
        keys.retain(|_, it| !it.is_null() && it.as_array().is_none_or(|list| !list.is_empty()));
    }
    value.serialize(to)
}

impl Call {
    pub fn masked(mut self) -> Self {
        for words in [&mut self.arguments, &mut self.shape.sbatch] {
            let typed = words.clone();
            secrets::mask_words(words);
            self.is_masked |= *words != typed;
        }
        self
    }
}
