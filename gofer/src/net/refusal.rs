//! What was refused, and telling the user which flag would allow it.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;

use super::rule::Name;
use crate::client::lock;

/// So that a port scan cannot flood the terminal. The log has the rest.
const MAX_NOTICES: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    Address(SocketAddr),
    /// A name and a port.
    Server(Name, u16),
    /// Traffic that shows no server name, to an address that only a name allows.
    Unnamed(SocketAddr),
    Lookup(Name),
    /// A private address that a name resolves to.
    Answer(Name, IpAddr),
    /// A lookup in a sandbox that has no resolver to say which name it was for.
    AnyLookup,
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (what, rule) = match self {
            Self::Address(to) if to.ip().is_loopback() => {
                (format!("the host's {to}, where the sandbox has no server"), to.to_string())
            }
            Self::Address(to) => (to.to_string(), to.to_string()),
            Self::Server(name, port) => (format!("{name}:{port}"), format!("{name}:{port}")),
            Self::Unnamed(to) => (format!("{to} without a server name to check"), to.to_string()),
            Self::Lookup(name) => (format!("a lookup of {name}"), name.to_string()),
            Self::Answer(name, ip) => (format!("{name}'s private address {ip}"), ip.to_string()),
            Self::AnyLookup => ("a name lookup".into(), "NAME or --net open".into()),
        };
        write!(out, "refused {what}; to allow it, pass --allow-net {rule}")
    }
}

/// Prints each refusal once, on standard error.
pub struct Notices {
    told: Mutex<BTreeSet<String>>,
    line_end: &'static str,
}

impl Notices {
    /// Must be called before the process is confined.
    pub fn on_standard_error() -> Self {
        // The launcher may have made the terminal raw.
        let line_end = if io::stderr().is_terminal() { "\r\n" } else { "\n" };
        Self { told: Mutex::default(), line_end }
    }

    pub fn tell(&self, refusal: &Refusal) {
        tracing::debug!("{refusal}");
        let mut told = lock(&self.told);
        let text = match told.len() {
            ..MAX_NOTICES => refusal.to_string(),
            _ if told.contains(&refusal.to_string()) => return,
            _ => "more was refused; --log FILE --log-level debug lists it all".into(),
        };
        let line = format!("ravelin: {text}{}", self.line_end);
        if told.insert(text) {
            drop(told);
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }
}
