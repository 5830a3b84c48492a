//! The one protocol to a running sandbox, and its client.
//!
//! A sandbox has one *control socket*. Each packet on it is a [`Request`], and most bring a stream
//! socket of their own, the *call*. Everything else about that request travels on the call, in
//! [frames](ravelin_wire::frame). So the host gives each call its own back-pressure, and closing
//! the socket cancels it. The Sentry's first frame on a call is a `Result`.
//!
//! The client believes nothing that the Sentry says, and bounds all that it reads.
#![forbid(unsafe_code)]

mod client;
mod files;
mod pods;
mod protocol;
mod streams;

pub use self::client::{Call, Control, would_block};
pub use self::files::*;
pub use self::pods::{Join, Setup};
pub use self::protocol::*;
pub use self::streams::{Layout, Streams, TerminalSize};
