//! Stands in for `regex`, with which `oci-spec` checks one ASCII pattern.
//!
//! The Unicode tables of `regex` would be a third of the pointers in the `ravelin` program. The
//! loader relocates all of those at each start, and each sandbox keeps a private copy.

pub use regex_lite::*;
