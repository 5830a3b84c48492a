//! What the Sentry and the network gofer say to each other.
//!
//! The socket keeps message boundaries. Each [`Request`] gets one reply at once, a
//! `Result<Granted, i32>`. Whatever takes time happens on the socket that comes with it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

/// Where the guest finds the resolver, over UDP and TCP. It is no address of the host's.
pub const RESOLVER: SocketAddr = SocketAddr::new(IpAddr::V4(RESOLVER_IP), 53);
pub const RESOLVER_IP: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

/// More than any message in either direction.
pub const MAX_MESSAGE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    Udp,
}

/// The methods of [`Client`](super::Client) say what each means.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Request {
    Connect(Transport, SocketAddr),
    Route(SocketAddr),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Granted {
    pub source: IpAddr,
    pub is_relayed: bool,
}
