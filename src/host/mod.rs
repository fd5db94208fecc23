//! The machine underneath: processes, the environment, files, locks and the shell's quoting.

mod digest;
mod document;
mod environment;
pub mod files;
pub mod glob;
mod identity;
pub mod lines;
mod lock;
mod process;
pub mod shell;
pub mod shipped;
mod word;
mod words;

pub use digest::Digest;
pub use document::{Document, keys_of};
pub use environment::Environment;
pub use identity::{ProcessId, hostname, own_program, unique_token};
pub use lock::Lock;
pub use process::{Command, Output, check_reply_size, wait_for};
pub use word::Word;
pub use words::Words;
