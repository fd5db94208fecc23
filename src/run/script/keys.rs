//! The keys in a script's comments: `# sortie: metric.NAME = { ... }` and `# sortie: stop_if_idle = "10m"`.

use std::sync::LazyLock;

use indexmap::IndexMap;
use regex::Regex;

use crate::diagnostic::{Error, Result};
use crate::host::Document;
use crate::recipe::Metric;
use crate::run::subject::filled_metrics;
use crate::shape::TimeLimit;

/// The key of a run's point that holds its number in its array.
pub const TASK: &str = "task";

/// A second `#` switches the comment off, as it does a directive.
static COMMENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)(?:^\s*|^[^#]*\s)#\s*sortie\s*:?\s*(metric|stop[_-]if[_-]idle)\S*\s*[.=]")
        .expect("this pattern is valid")
});

/// The keys as they are written.
pub struct ScriptKeys {
    metrics: IndexMap<String, Metric>,
    pub stop_if_idle: Option<TimeLimit>,
    document: Document,
}

impl ScriptKeys {
    pub fn read(name: &str, script: &str) -> Result<Self> {
        // Every line keeps its number and its columns, so that a mistake is shown at its place.
        let as_toml = |line: &str| match COMMENT.captures(line).and_then(|found| found.get(1)) {
            Some(key) => {
                let name = key.as_str().to_lowercase().replace('-', "_");
                format!("{}{name}{}\n", " ".repeat(key.start()), &line[key.end()..])
            }
            None => "\n".into(),
        };
        let document = Document::parse(name, &String::from_iter(script.lines().map(as_toml)))?;
        document.allow_only(&["metric", "stop_if_idle"])?;
        let metrics: IndexMap<String, Metric> = document.value("metric")?.unwrap_or_default();
        for (name, table) in document.tables("metric")? {
            metrics[&name].validate(&table)?;
            if let Some(key) = metrics[&name].same_across.iter().find(|key| *key != TASK) {
                return Err(Error::unknown("key of an array", key, [TASK])
                    .at(table.locate(&["same_across"])));
            }
        }
        Ok(Self { metrics, stop_if_idle: document.value("stop_if_idle")?, document })
    }

    /// The metrics of one run. Each of `values` is a placeholder's name, with its value if that is known.
    pub fn metrics(&self, values: &[(&str, Option<u32>)]) -> Result<IndexMap<String, Metric>> {
        let fill = |written: &str| {
            values.iter().try_fold(written.to_owned(), |text, (name, value)| {
                let placeholder = format!("{{{name}}}");
                match value {
                    Some(value) => Ok(text.replace(&placeholder, &value.to_string())),
                    None if !text.contains(&placeholder) => Ok(text),
                    None => Err(error!("the script's directives do not tell `{placeholder}`")
                        .at(self.document.locate_text(&placeholder))
                        .hint("write the number itself")),
                }
            })
        };
        filled_metrics(&self.metrics, &self.document, fill)
    }
}
