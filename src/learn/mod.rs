//! Writes a profile from what the cluster says of itself.
