//! `doctor`, with real compilers, MPIs and Slurm. There is no GPU, so no GPU probe may pass.
