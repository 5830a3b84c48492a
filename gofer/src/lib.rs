//! The host file broker: the only process of a sandbox that opens anything.
//!
//! The Sentry holds a [`Client`]. It names host files by a [`Handle`] and one path component, and
//! is handed descriptors of regular files only, so data never crosses the socket and no directory
//! descriptor ever does.
#![forbid(unsafe_code)]

mod client;
mod protocol;
mod watch;

pub use client::{Client, Entry, Handle, Opened, Scratch, Walk};
pub use protocol::{Access, Attributes, Listed, Listing, NewNode, Rename, Stat, StatFs, Time};
pub use watch::{Change, Watch};

/// The error of a host call, as the guest's.
fn errno(error: rustix::io::Errno) -> ravelin_abi::Errno {
    ravelin_abi::Errno::from_raw(error.raw_os_error())
}
