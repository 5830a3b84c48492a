//! The host's Unix sockets that the user has named as mounts, to which the launcher connects the Sentry.
//!
//! Each is held by its inode from the start, so no later change of a name can lead to another socket.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;

use ravelin_gofer::Grant;
use ravelin_spec::failure::{Attempt, Result};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// Each socket, with the index of its grant.
pub struct NamedSockets(Vec<(u32, OwnedFd)>);

impl NamedSockets {
    pub fn open(grants: &[Grant]) -> Result<Self> {
        let is_socket =
            |it: &Grant| it.path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket());
        let open = |(index, Grant { path, .. }): (u32, &Grant)| {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let socket = rustix::fs::open(path, flags, Mode::empty());
            Ok((index, socket.to(format_args!("open the socket {}", path.display()))?))
        };
        (0..).zip(grants).filter(|(_, it)| is_socket(it)).map(open).collect::<Result<_>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Never waits: a listener whose backlog is full gives `EAGAIN`.
    pub fn connect(&self, grant: u32, is_datagram: bool) -> Result<OwnedFd, Errno> {
        let (_, named) = self.0.iter().find(|(it, _)| *it == grant).ok_or(Errno::CONNREFUSED)?;
        // The launcher works in the host's `/proc`, which a container's has outside its root.
        let address = SocketAddrUnix::new(format!("self/fd/{}", named.as_raw_fd()))?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let style = if is_datagram { SocketType::DGRAM } else { SocketType::STREAM };
        let socket = net::socket_with(AddressFamily::UNIX, style, flags, None)?;
        net::connect(&socket, &address).map(|()| socket)
    }
}
