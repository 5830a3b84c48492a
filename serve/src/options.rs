//! The flags of `ravelin serve`.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueHint};
use ravelin_spec::quantity;

use crate::interpreter::InterpreterOptions;

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,

    /// Where to listen; port 0 takes any that is free
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:3000", value_parser = address)]
    pub(crate) listen: SocketAddr,

    /// Offer each policy file NAME.toml in DIR as the template NAME
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub(crate) templates: Option<PathBuf>,

    /// Accept the API keys in this TOML file, each with its own sandboxes, templates and quota
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub(crate) keys: Option<PathBuf>,

    /// The most sandboxes at once, running or paused; beyond it, create gets 429
    #[arg(long, value_name = "N", default_value = "500")]
    pub(crate) max_sandboxes: NonZero<usize>,

    /// The most disk for paused sandboxes and snapshots; beyond it, a pause or a snapshot gets 507
    #[arg(long, value_name = "SIZE", default_value = "64G", value_parser = quantity::size)]
    pub(crate) max_saved: u64,

    /// The name under which a later server finds this one's sandboxes and snapshots [default: ADDR:PORT]
    #[arg(long, value_name = "NAME", value_parser = instance)]
    pub(crate) instance: Option<String>,

    /// The largest request, uploads and ports aside; beyond it, a request gets 413
    #[arg(long, value_name = "SIZE", default_value = "8M", value_parser = quantity::size)]
    pub(crate) max_request: u64,

    /// The largest upload of files, once it is unpacked
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = quantity::size)]
    pub(crate) max_upload: u64,

    /// What follows `PORT-ID.` in the host names of sandboxes [default: localhost:PORT]
    #[arg(long, value_name = "NAME", value_parser = domain)]
    pub(crate) domain: Option<String>,

    /// Ask for no token on the ports of a sandbox, unless it was created with private ports
    #[arg(long)]
    pub(crate) public_ports: bool,

    /// Speak HTTPS, with the certificate for *.DOMAIN in this PEM file
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, requires_all = ["tls_key", "domain"])]
    pub(crate) tls_cert: Option<PathBuf>,

    /// The PEM file with the private key of --tls-cert
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, requires = "tls_cert")]
    pub(crate) tls_key: Option<PathBuf>,

    /// Be one of the replicas that share the store of --instance, and listen here for the others
    #[arg(long, value_name = "ADDR:PORT", value_parser = replica_address, requires = "instance")]
    pub(crate) cluster: Option<SocketAddr>,

    /// How long a replica that is to end lets requests finish, before it breaks them off
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = quantity::time, requires = "cluster")]
    pub(crate) drain_time: Duration,
}

#[derive(Subcommand)]
pub enum Command {
    /// Add the template for E2B's code interpreter, from the host's Python or from an image
    AddInterpreter(Box<InterpreterOptions>),
}

impl Options {
    pub(crate) fn scheme(&self) -> &'static str {
        if self.tls_cert.is_some() { "https" } else { "http" }
    }

    /// What follows `PORT-ID.` in the host names of sandboxes, for a server at `address`.
    pub(crate) fn domain(&self, address: SocketAddr) -> String {
        self.domain.clone().unwrap_or_else(|| format!("localhost:{}", address.port()))
    }

    /// A server on any free port has no name by default, since no later server takes its place.
    pub(crate) fn instance(&self) -> Option<String> {
        self.instance.clone().or_else(|| (self.listen.port() != 0).then(|| self.listen.to_string()))
    }
}

fn instance(text: &str) -> Result<String, &'static str> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:[]".contains(&byte);
    match (1..=64).contains(&text.len()) && !text.starts_with('.') && text.bytes().all(is_plain) {
        true => Ok(text.into()),
        false => Err("expected a name such as api-1, or an address such as 127.0.0.1:3000"),
    }
}

fn domain(text: &str) -> Result<String, &'static str> {
    let (host, port) = text.split_once(':').unwrap_or((text, "1"));
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let is_label = |label: &str| (1..=63).contains(&label.len()) && label.bytes().all(is_plain);
    match host.split('.').all(is_label) && port.parse::<NonZero<u16>>().is_ok() {
        true => Ok(text.into()),
        false => Err("expected a host name such as sandbox.example.org, with or without :PORT"),
    }
}

/// Kubernetes gives a pod's IPv6 address without brackets.
fn replica_address(text: &str) -> Result<SocketAddr, &'static str> {
    let bracketed = text.rsplit_once(':').map(|(host, port)| format!("[{host}]:{port}"));
    match address(text).or_else(|cause| bracketed.and_then(|it| it.parse().ok()).ok_or(cause))? {
        it if it.ip().is_unspecified() => {
            Err("expected an address that the other replicas can reach")
        }
        it => Ok(it),
    }
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let local = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text);
    let local = local.parse::<u16>().map(|port| (Ipv4Addr::LOCALHOST, port).into());
    local.or_else(|_| text.parse()).map_err(|_| "expected one such as 127.0.0.1:3000 or [::1]:3000")
}
