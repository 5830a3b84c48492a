//! The numbers by which a snapshot knows each kind of open file, inode and socket.
//!
//! The traits here are required by `FileOps`, `InodeOps` and `Protocol`. So a new kind does not compile
//! until it is listed below, for which it must be [`Persist`]. No number may ever be reused.

use std::any::Any;
use std::sync::{Arc, OnceLock, Weak};

use super::{Codec, Error, Loader, Persist, Result, Saver};
use crate::vfs::{FileOps, InodeOps};
use crate::{
    aio, cgroup, dev, event, fs, ipc, landlock, namespace, net, pipe, procfs, seccomp, task, tty,
    uring, vfs,
};

macro_rules! kinds {
    ($family:path: $saved:ident { $($number:literal => $kind:ty,)* }) => {
        /// [`Persist`], for a trait object.
        pub trait $saved {
            fn save_kind(&self, to: &mut Saver) -> Result<()>;
            fn save_kind_cells(&self, to: &mut Saver) -> Result<()>;
            fn load_kind_cells(&self, from: &mut Loader) -> Result<()>;
        }

        $(impl $saved for $kind {
            fn save_kind(&self, to: &mut Saver) -> Result<()> {
                to.put::<u8>(&$number)?;
                Persist::save(self, to)
            }

            fn save_kind_cells(&self, to: &mut Saver) -> Result<()> {
                self.save_cells(to)
            }

            fn load_kind_cells(&self, from: &mut Loader) -> Result<()> {
                self.load_cells(from)
            }
        })*

        impl Persist for Box<dyn $family> {
            fn save(&self, to: &mut Saver) -> Result<()> {
                self.save_kind(to)
            }

            fn load(from: &mut Loader) -> Result<Self> {
                match from.take::<u8>()? {
                    $($number => Ok(Box::new(<$kind as Persist>::load(from)?)),)*
                    _ => Err(Error::Damaged),
                }
            }

            fn save_cells(&self, to: &mut Saver) -> Result<()> {
                self.save_kind_cells(to)
            }

            fn load_cells(&self, from: &mut Loader) -> Result<()> {
                self.load_kind_cells(from)
            }
        }
    };
}

kinds! {
    FileOps: SavedFile {
        0 => vfs::PathOnly,
        1 => vfs::OpenDirectory,
        2 => vfs::Inotify,
        3 => vfs::mount::MountContext,
        4 => vfs::mount::TreeGuard,
        5 => fs::HostOpenFile,
        6 => fs::OverlayOpenFile,
        7 => fs::TmpfsOpenFile,
        8 => pipe::PipeEnd,
        9 => net::Socket,
        10 => event::Epoll,
        11 => event::EventFd,
        12 => event::SignalFd,
        13 => event::TimerFd,
        14 => tty::Master,
        15 => tty::Slave,
        16 => dev::MemoryDevice,
        17 => dev::StreamHandle,
        18 => procfs::Rendered,
        19 => procfs::OpenMemory,
        20 => procfs::OpenPageMap,
        21 => task::PidFd,
        22 => namespace::NamespaceFile,
        23 => ipc::OpenQueue,
        24 => seccomp::Listener,
        25 => aio::MappedRing,
        26 => landlock::Ruleset,
        27 => uring::RingFile,
        28 => fs::fuse::Device,
        29 => fs::fuse::OpenFile,
        30 => fs::fuse::OpenDirectory,
        31 => fs::overlayfs::OpenFile,
        32 => fs::overlayfs::OpenDirectory,
        33 => cgroup::OpenFile,
        34 => cgroup::ProgramFile,
        35 => task::PerfEvent,
    }
}

kinds! {
    InodeOps: SavedInode {
        0 => vfs::Bare,
        1 => fs::HostNode,
        2 => fs::OverlayNode,
        3 => fs::TmpfsNode,
        4 => procfs::Node,
        5 => tty::PtsRoot,
        6 => dev::StreamNode,
        7 => namespace::NamespaceFile,
        8 => ipc::QueueDirectory,
        9 => ipc::OpenQueue,
        10 => fs::ImageNode,
        11 => fs::fuse::Node,
        12 => fs::overlayfs::Node,
        13 => cgroup::Node,
    }
}

kinds! {
    net::Protocol: SavedProtocol {
        0 => net::Unix,
        1 => net::Tcp,
        2 => net::Datagram,
        3 => net::Netlink,
    }
}

/// Saves what is [attached](vfs::Inode::attach) to an inode.
pub(crate) struct Attached;

type Slot = OnceLock<Arc<dyn Any + Send + Sync>>;

#[derive(Persist)]
enum Attachment {
    Pipe(Arc<pipe::Pipe>),
    Socket(Weak<net::Endpoint>),
    Terminal(Weak<tty::Terminal>),
}

impl Codec<Slot> for Attached {
    fn save(_: &Slot, _: &mut Saver) -> Result<()> {
        Ok(())
    }

    fn load(_: &mut Loader) -> Result<Slot> {
        Ok(OnceLock::new())
    }

    fn save_cells(cell: &Slot, to: &mut Saver) -> Result<()> {
        let known = |any: &Arc<dyn Any + Send + Sync>| {
            let pipe = any.clone().downcast().ok().map(Attachment::Pipe);
            pipe.or_else(|| any.downcast_ref().cloned().map(Attachment::Socket))
                .or_else(|| any.downcast_ref().cloned().map(Attachment::Terminal))
                .ok_or_else(|| Error::refused("an inode holds something that cannot be saved"))
        };
        to.put(&cell.get().map(known).transpose()?)
    }

    fn load_cells(cell: &Slot, from: &mut Loader) -> Result<()> {
        let Some(attachment) = from.take()? else { return Ok(()) };
        cell.get_or_init(|| match attachment {
            Attachment::Pipe(pipe) => pipe,
            Attachment::Socket(endpoint) => Arc::new(endpoint),
            Attachment::Terminal(terminal) => Arc::new(terminal),
        });
        Ok(())
    }
}
