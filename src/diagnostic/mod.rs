//! What sortie tells people: errors, findings and progress, with their places in files.

pub mod console;
#[macro_use]
mod error;
mod finding;
mod keyword;
mod location;
mod render;
mod spelling;
pub mod text;
mod warnings;

pub use error::{Context, Error, OkOrLog, Result};
pub use finding::{Finding, Severity};
pub(crate) use keyword::{FromText, keywords, serde_as_text};
pub use location::Location;
pub use spelling::{nearest, suggestion};
pub use warnings::Warnings;
