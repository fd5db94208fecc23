//! `alloc`, on real Slurm and through a real terminal.
