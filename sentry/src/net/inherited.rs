//! Listening sockets that a container is given as descriptors, as by socket activation.
//!
//! Such a socket stays in the host's network namespace in which it was made. The guest can accept its
//! clients, but its address is not one of the sandbox's.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ravelin_abi::fs::OpenFlags;
use ravelin_abi::socket::SocketType;
use ravelin_abi::{Result, net};
use serde::{Deserialize, Serialize};

use super::{Kind, Socket, Unix, inet};
use crate::CurrentTask;
use crate::vfs::File;

/// What the Sentry cannot ask a host's listening stream socket itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Listener {
    pub address: ListenerAddress,
    /// Whether it was non-blocking when it was handed over. On the host it must be so by now.
    pub is_nonblocking: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum ListenerAddress {
    Tcp(SocketAddr),
    /// The `sun_path`, with the NUL that ends a path or starts an abstract name.
    Unix(Vec<u8>),
}

impl Listener {
    /// Makes a socket of the guest from the host's `socket`, which this describes.
    pub fn open(self, task: &CurrentTask, socket: OwnedFd) -> Result<Arc<File>> {
        let kind = |family| Kind { family, style: SocketType::Stream, protocol: 0 };
        let own = match self.address {
            ListenerAddress::Tcp(address) => {
                let family = if address.is_ipv4() { net::AF_INET } else { net::AF_INET6 };
                inet::open_inherited(task, kind(family), address)
            }
            ListenerAddress::Unix(path) => {
                let own = Socket::new(Unix::new(task, kind(net::AF_UNIX))?);
                let family = (net::AF_UNIX as u16).to_ne_bytes();
                own.endpoint().lock().name = Some([&family, &path[..]].concat().into());
                own
            }
        };
        let endpoint = own.endpoint();
        endpoint.register(task)?;
        let link = Arc::new(task.kernel().network().outside.adopt(socket, &endpoint.waiters)?);
        endpoint.lock().backlog.get_or_insert_default().host_listener = Some(link);
        let flags = if self.is_nonblocking { OpenFlags::NONBLOCK } else { OpenFlags::empty() };
        Ok(own.into_file(task, flags))
    }
}
