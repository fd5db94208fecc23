//! Tables, pages and plots.

mod bench;
pub mod binary;
pub mod compare;
pub mod csv;
mod doctor;
pub mod gpus;
pub mod junit;
mod markup;
mod node;
pub mod page;
mod runs;
pub mod site;
pub mod standing;
mod survey;
mod table;

pub use bench::bench_table;
pub use doctor::doctor_text;
pub use node::{NodePicture, plan_table};
pub use runs::{run_details, run_table};
pub use survey::survey_text;
pub use table::Table;
