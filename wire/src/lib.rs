//! How Ravelin's processes pass messages and descriptors to one another.
//!
//! A message is a value in `postcard`'s encoding. It travels either as one packet on a [`Channel`],
//! or as a [`frame`] on a byte stream. The peer may be hostile, so every reader has a size limit.
#![forbid(unsafe_code)]

mod channel;
mod files;
pub mod frame;
mod ready;

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::channel::{Channel, socket_pair};
pub use self::files::{
    buffer, receive_files, receive_message, send_files, send_message, send_with,
};
pub use self::ready::{is_readable, wait_ready};

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("messages are plain data")
}

/// Fails with [`io::ErrorKind::InvalidData`] if `bytes` are not a `T`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(|_| malformed())
}

/// The error for a peer that has broken the protocol.
pub fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the Sentry has sent a malformed message")
}
