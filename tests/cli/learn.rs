//! `site learn`, on real Slurm.
