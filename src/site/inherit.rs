//! Named tables that build on each other through `extends`.

use crate::diagnostic::{Error, Result};
use crate::host::Document;

/// The longest chain of `extends`.
const DEEPEST: usize = 32;

/// Returns the table `name` laid over all that it extends. `find` looks up one table by its name.
pub fn flatten(
    kind: &str,
    name: &str,
    mut find: impl FnMut(&str) -> Result<Document>,
) -> Result<Document> {
    let mut chain = vec![name.to_owned()];
    let mut layers = vec![find(name)?];
    while let Some(child) = layers.last()
        && let Some(parent) = child.value::<String>("extends")?
    {
        let place = child.locate(&["extends"]);
        let is_cycle = chain.contains(&parent);
        chain.push(parent.clone());
        if is_cycle || chain.len() > DEEPEST {
            let fault = match is_cycle {
                true => format!("extends itself: {}", chain.join(" -> ")),
                false => format!("extends more than {DEEPEST} others"),
            };
            return Err(error!("{kind} `{name}` {fault}").at(place).hint("remove one `extends`"));
        }
        layers.push(find(&parent).map_err(|error| error.at(place))?);
    }
    let base = layers.pop().unwrap_or_default();
    Ok(layers.iter().rfold(base, |base, layer| base.under(layer)).without(&["extends"]))
}

/// Returns the entry `name` of `tables`, laid over the other entries that it extends.
pub fn entry(kind: &str, name: &str, tables: &Document) -> Result<Document> {
    flatten(kind, name, |name| match tables.has(name) {
        true => tables.table(name),
        false => Err(Error::unknown(kind, name, tables.keys())),
    })
}
