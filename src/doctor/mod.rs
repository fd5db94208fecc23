//! Tries a toolchain on the cluster, with probes of our own.
