//! A Python job works in its own copy of the project, so that relative paths mean what they did in the
//! checkout, and nothing that it writes can reach that.

mod contents;
mod copying;
mod earlier;
mod hazards;
mod layout;

pub use copying::{copy_project, remove_project};
pub(super) use earlier::output_in;
pub(super) use layout::Layout;

use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;

use crate::record::ProjectCopy;

/// What has been decided, for all the runs of a call.
#[derive(Default)]
pub(super) struct Known {
    /// By the job's name and the address of its program.
    layouts: HashMap<(String, usize), Option<Rc<Layout>>>,
    /// By the same, and the large files that the command names.
    copies: HashMap<(String, usize, Vec<PathBuf>), ProjectCopy>,
    /// Whether each folder that a command writes to holds only results.
    outputs: HashMap<PathBuf, bool>,
    /// By the job's name, its program, its nodes and its own lines: whether a line leads it to the checkout.
    uses_checkout: HashMap<(String, usize, u32, String), bool>,
}

fn key_of(point: &super::PlannedPoint) -> (String, usize) {
    (point.job.name.clone(), point.python.as_ref().map_or(0, |it| Rc::as_ptr(it).addr()))
}
