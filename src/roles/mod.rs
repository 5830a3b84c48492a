//! What the launcher's children do, from their fork on.

mod allocator;
mod changes;
pub mod gofer;
mod job;
pub mod platform;
mod prepare;
pub mod sentry;
mod service;
