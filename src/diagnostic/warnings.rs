//! Warnings that are given once, however many points of a sweep draw them.

use super::{Error, console};

/// The messages of the warnings that have been shown.
#[derive(Default)]
pub struct Warnings(Vec<String>);

impl Warnings {
    pub fn warn_once(&mut self, warning: &Error) {
        if !self.0.iter().any(|shown| shown == warning.message()) {
            self.0.push(warning.message().to_owned());
            console::warn(warning);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
