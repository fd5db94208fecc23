//! `bench` on PoCL.
