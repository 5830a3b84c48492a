//! The Sentry's ways to have other processes do what its fences forbid it to do itself.

pub mod launcher;
pub mod resident;
pub mod signals;
