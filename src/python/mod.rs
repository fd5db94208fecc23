//! What can be known of a Python program without running it.

mod code;
mod known;
mod launchers;

pub use code::{Code, Entry, Sharing};
pub use known::KNOWN;
pub use launchers::{LauncherCall, Workers};
