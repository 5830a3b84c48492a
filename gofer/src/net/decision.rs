//! What is decided about the network, and by whom: for the audit log, and for those who are asked.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::Transport;
use super::rule::Name;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision {
    pub subject: Subject,
    pub ruling: Ruling,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subject {
    pub step: Step,
    /// The name or the address that is ruled on.
    pub host: String,
    pub port: Option<u16>,
    pub address: Option<IpAddr>,
    /// With an address for `host`, this is only what is known to lead there.
    pub name: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Lookup,
    /// An address in the answer to a lookup.
    Answer,
    Connect(Transport),
    /// A TLS hello or an HTTP request names its server, on a connection that has been made.
    Request,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ruling {
    Allow(Grounds),
    Deny(Grounds),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Grounds {
    /// A rule, or the lack of one.
    Policy,
    Person,
    Hook,
    /// An earlier answer, which was for the rest of the run.
    Remembered,
    Timeout,
    NoTerminal,
    /// Whoever was to answer has failed.
    Failure,
    /// Too many questions were waiting.
    Flood,
    /// The guest has given up.
    Withdrawn,
}

impl Subject {
    pub fn lookup(name: impl ToString) -> Self {
        let host = name.to_string();
        Self { step: Step::Lookup, name: Some(host.clone()), host, port: None, address: None }
    }

    pub fn at(step: Step, target: SocketAddr) -> Self {
        let (ip, port) = (super::address::destination(target.ip()), Some(target.port()));
        Self { step, host: ip.to_string(), port, address: Some(ip), name: None }
    }

    /// The same, ruled on by this name.
    pub(super) fn called(self, name: &Name) -> Self {
        Self { host: name.to_string(), name: Some(name.to_string()), ..self }
    }

    pub fn transport(&self) -> Option<Transport> {
        match self.step {
            Step::Connect(transport) => Some(transport),
            Step::Request => Some(Transport::Tcp),
            Step::Lookup | Step::Answer => None,
        }
    }
}

/// As a rule of `--allow-net`.
impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.port {
            Some(port) if self.host.contains(':') => write!(out, "[{}]:{port}", self.host),
            Some(port) => write!(out, "{}:{port}", self.host),
            None => out.write_str(&self.host),
        }
    }
}

impl Ruling {
    pub const NO_RULE: Self = Self::Deny(Grounds::Policy);

    pub(super) fn of_policy<T, E>(verdict: &Result<T, E>) -> Self {
        if verdict.is_ok() { Self::Allow(Grounds::Policy) } else { Self::NO_RULE }
    }

    pub fn allows(self) -> bool {
        matches!(self, Self::Allow(_))
    }
}
