//! Ids: of jobs that sortie did not submit, and of runs in other projects.

mod foreign;
mod projects;
