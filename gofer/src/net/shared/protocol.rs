//! What the Sentry and a container's network gofer say to each other.
//!
//! Each [`Request`] gets one reply at once, a `Result<T, i32>`. Addresses are spelt in the family
//! of their socket.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// More than any request: a datagram, and where it goes.
pub const MAX_REQUEST: usize = (64 << 10) + 128;
pub const MAX_REPLY: usize = 64;

/// A socket that the gofer keeps.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Handle(pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    Tcp,
    Udp,
    /// The echo messages of ICMP.
    Ping,
}

/// The options that decide who may share a port, and what passes through it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub reuses_address: bool,
    pub reuses_port: bool,
    pub broadcasts: bool,
    /// As `getsockopt` gives it, if it is not the host's to choose.
    pub receive_buffer: Option<usize>,
}

/// What a sender has chosen of a datagram's header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub source: Option<IpAddr>,
    pub hops: Option<u8>,
    pub class: Option<u8>,
}

/// A question of rtnetlink(7).
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Query {
    Links,
    Addresses,
    Routes,
    RouteTo(IpAddr),
}

/// The methods of [`Client`](super::Client) say what each means.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request<'a> {
    Dial(SocketAddr),
    Route(SocketAddr),
    Bind { service: Service, address: SocketAddr, is_v6_only: bool, settings: Settings },
    Configure(Handle, Settings),
    Listen(Handle, i32),
    Connect(Handle, Option<SocketAddr>),
    Send { from: Handle, to: SocketAddr, header: Header, bytes: &'a [u8] },
    Release(Handle),
    Survey(Query),
}
