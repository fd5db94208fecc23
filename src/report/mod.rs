//! Tables, pages and plots.

mod node;

pub mod site;

mod survey;

mod table;

pub use node::{NodePicture, plan_table};
pub use survey::survey_text;
pub use table::Table;
