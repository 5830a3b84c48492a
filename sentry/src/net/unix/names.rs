//! The names of Unix sockets: paths in the file system, and abstract names.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use ravelin_abi::fs::{DeviceId, FileType, Mode};
use ravelin_abi::landlock::Scopes;
use ravelin_abi::socket::SocketType;
use ravelin_abi::{Errno, Result, net};

use super::host::HostSocket;
use crate::net::Address;
use crate::net::endpoint::Endpoint;
use crate::pod::SharedFile;
use crate::snapshot::Persist;
use crate::sync::Mutex;
use crate::vfs::{self, Location, Path};
use crate::{CurrentTask, fs};

const FAMILY: [u8; 2] = (net::AF_UNIX as u16).to_ne_bytes();
/// How many names there are for sockets that ask for any: five hexadecimal digits.
const AUTOMATIC_NAMES: u32 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name<'a> {
    Unnamed,
    Path(&'a [u8]),
    /// With the NUL that it starts with.
    Abstract(&'a [u8]),
}

impl<'a> Name<'a> {
    /// Decodes a `sockaddr_un`.
    pub fn parse(address: &'a [u8]) -> Result<Self> {
        match address.strip_prefix(&FAMILY).ok_or(Errno::EINVAL)? {
            name if name.len() > net::UNIX_PATH_MAX as usize => Err(Errno::EINVAL),
            [] => Ok(Self::Unnamed),
            name @ [0, ..] => Ok(Self::Abstract(name)),
            name => Ok(Self::Path(name.split(|&byte| byte == 0).next().unwrap_or(name))),
        }
    }

    pub fn address(self) -> Address {
        match self {
            Self::Unnamed => FAMILY.into(),
            Self::Path(path) => [&FAMILY, path, &[0]].concat().into(),
            Self::Abstract(name) => [&FAMILY, name].concat().into(),
        }
    }

    /// The socket that has this name, and the type of `seeker`. An abstract name is looked for in
    /// the namespace of `seeker`.
    pub fn find(self, task: &CurrentTask, seeker: &Endpoint) -> Result<Arc<Endpoint>> {
        let style = seeker.kind.style;
        let found = match self {
            Self::Unnamed => return Err(Errno::EINVAL),
            Self::Path(path) => {
                let place = vfs::resolve_socket(task, path)?;
                match SharedFile::of(task, place.inode()) {
                    Some(file) => file.get(),
                    None => place.inode().attached::<Weak<Endpoint>>().and_then(|it| it.upgrade()),
                }
            }
            Self::Abstract(_) => {
                let key = (style, self.address());
                let names = seeker.network.abstract_names.0.lock();
                names.bound.get(&key).and_then(Weak::upgrade)
            }
        };
        // A scope does not cut a datagram socket off from the peer that it has already.
        if let (Self::Abstract(_), Some(found)) = (self, &found)
            && let Some(theirs) = found.domain.get()
            && !seeker.lock().is_connected_to(found)
        {
            task.credentials().domain.check_scope(Scopes::ABSTRACT_UNIX_SOCKET, theirs)?;
        }
        match found.filter(|endpoint| !endpoint.lock().is_closed) {
            Some(endpoint) if endpoint.kind.style == style => Ok(endpoint),
            Some(_) => Err(Errno::EPROTOTYPE),
            None => Err(Errno::ECONNREFUSED),
        }
    }

    /// The host's socket that this names, if the guest may connect to it.
    pub(super) fn find_on_host(self, task: &CurrentTask) -> Option<HostSocket> {
        let Self::Path(path) = self else { return None };
        let place = vfs::resolve_socket(task, path).ok()?;
        let (host, grant) = fs::grant_of_root(place.inode())?;
        let through = match Arc::ptr_eq(host, &task.kernel().host) {
            true => None,
            false => {
                let mut containers = task.kernel().containers().into_iter();
                Some(containers.find(|it| Arc::ptr_eq(&it.host, host))?.sockets.clone()?)
            }
        };
        Some(HostSocket { grant, through, place })
    }

    /// Makes this the name of `endpoint`, or picks an abstract one if this is unnamed.
    pub fn claim(self, task: &CurrentTask, endpoint: &Arc<Endpoint>) -> Result<Claim> {
        let names = &endpoint.network.abstract_names;
        match self {
            Self::Unnamed => names.claim_any(endpoint),
            Self::Abstract(_) => names.claim(self.address(), endpoint),
            Self::Path(path) => {
                let (path, mode) = (Path::new(path), Mode::new(0o777));
                let place = vfs::make_node(task, path, FileType::Socket, mode, DeviceId::default())
                    .map_err(|it| if it == Errno::EEXIST { Errno::EADDRINUSE } else { it })?;
                match SharedFile::of(task, place.inode()) {
                    Some(file) => _ = file.get_or(endpoint.clone()),
                    None => _ = place.inode().attach(|| Arc::new(Arc::downgrade(endpoint)))?,
                }
                Ok(Claim { address: self.address(), _place: Some(place), table: None })
            }
        }
    }
}

/// A socket's hold on its name.
#[derive(Persist)]
pub struct Claim {
    pub address: Address,
    /// For a path: keeps the inode, and so what is attached to it, in memory.
    _place: Option<Location>,
    /// For an abstract name: where it is registered.
    table: Option<(Arc<AbstractNames>, SocketType)>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some((names, style)) = &self.table {
            names.0.lock().bound.remove(&(*style, self.address.clone()));
        }
    }
}

/// Each type of socket has names of its own.
#[derive(Default, Persist)]
pub struct AbstractNames(Mutex<Table>);

#[derive(Default, Persist)]
struct Table {
    bound: HashMap<(SocketType, Address), Weak<Endpoint>>,
    last_automatic: u32,
}

impl AbstractNames {
    fn claim(self: &Arc<Self>, address: Address, endpoint: &Arc<Endpoint>) -> Result<Claim> {
        let (style, mut table) = (endpoint.kind.style, self.0.lock());
        if table.bound.contains_key(&(style, address.clone())) {
            return Err(Errno::EADDRINUSE);
        }
        table.bound.insert((style, address.clone()), Arc::downgrade(endpoint));
        Ok(Claim { address, _place: None, table: Some((self.clone(), style)) })
    }

    fn claim_any(self: &Arc<Self>, endpoint: &Arc<Endpoint>) -> Result<Claim> {
        let next = || {
            let mut table = self.0.lock();
            table.last_automatic = (table.last_automatic + 1) % AUTOMATIC_NAMES;
            Name::Abstract(format!("\0{:05x}", table.last_automatic).as_bytes()).address()
        };
        (0..AUTOMATIC_NAMES).find_map(|_| self.claim(next(), endpoint).ok()).ok_or(Errno::ENOSPC)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_ends_at_its_first_nul_and_an_abstract_name_does_not() {
        assert_eq!(Name::parse(b"\x01\0a\0b"), Ok(Name::Path(b"a")));
        assert_eq!(Name::parse(b"\x01\0\0a\0"), Ok(Name::Abstract(b"\0a\0")));
        assert_eq!(Name::parse(b"\x01\0"), Ok(Name::Unnamed));
        assert_eq!(Name::parse(b"\x01"), Err(Errno::EINVAL));
        assert_eq!(Name::parse(b"\x02\0a"), Err(Errno::EINVAL));
    }
}
