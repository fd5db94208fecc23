//! What a run has used: the sampler, the findings, and how they are shown.

mod accounts;
mod gpus;
mod hangs;
mod loads;
mod pages;
