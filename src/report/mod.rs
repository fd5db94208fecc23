//! Tables, pages and plots.

pub mod site;

mod table;

pub use table::Table;
