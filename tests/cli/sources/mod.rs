//! What sortie knows of other projects and of clusters, held to their own sources.

mod packages;
mod sites;
