//! Works out what a bash script would do, without running any of it.
//!
//! The parser is our own because words must be taken apart exactly as bash does it, also in text
//! that is only partly known, such as a wrapper that a here-document writes.

mod arithmetic;
mod builtins;
mod condition;
mod expand;
mod handling;
mod parser;
mod pattern;
mod reached;
mod run;
mod source;
mod state;
mod syntax;
mod utilities;
mod words;

pub use handling::Handling;
pub use reached::{Reached, Spot};
pub use run::{Call, Certainty, ScriptEnvironment, ScriptReader, ScriptTrace};
pub use source::{Place, Source};
pub use state::{SOMETHING, SPOOL, State, Text, UNKNOWN, is_known, shown};
pub use syntax::{Pipe, Script};

#[cfg(test)]
mod tests;
