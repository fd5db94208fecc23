//! Tables, pages and plots.

mod table;

pub use table::Table;
