//! The key `framework`.

use crate::diagnostic::keywords;

keywords! {
    /// How the ranks of a job find each other and their GPU.
    pub enum Framework as "framework" {
        Mpi = "mpi",
        Torch = "torch",
        Jax = "jax",
        None = "none",
    }
}

impl Framework {
    /// Whether a rank picks its GPU among all the node's, and meets the others at an address.
    pub fn picks_gpu(self) -> bool {
        matches!(self, Self::Torch | Self::Jax)
    }
}
