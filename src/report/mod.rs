//! Tables, pages and plots.

pub mod compare;
pub mod csv;
pub mod junit;
mod markup;
mod node;
pub mod page;
pub mod standing;

mod runs;

pub mod site;

mod survey;

mod table;

pub use node::{NodePicture, plan_table};
pub use runs::{run_details, run_table};
pub use survey::survey_text;
pub use table::Table;
