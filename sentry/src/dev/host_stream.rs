//! The host's standard streams, passed through to the guest.
//!
//! Other host processes share these open files. So their flags are never changed, and their
//! position is the host's own. A host socket appears as a pipe, since all that the guest may do
//! with it is move bytes. The exception to both is an inherited [`Listener`].

use std::io::{IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ravelin_abi::fs::{DeviceId, FileType, Mode, OpenFlags, Whence};
use ravelin_abi::poll::Events;
use ravelin_abi::{Errno, GuestAddr, Result, ioctl, raw};
use ravelin_gofer::Stat;
use ravelin_platform::HostFile;
use rustix::fs::fcntl_getfl;
use rustix::io::{ReadWriteFlags, ioctl_fionread, preadv2, pwritev2};

use super::host_watch::HostWatch;
use super::{MemoryDevice, host_readiness};
use crate::fs::host_io::stat;
use crate::net::Listener;
use crate::snapshot::{self, Loader, Persist, Stage};
use crate::sync::{Mutex, RwLock, rank};
use crate::vfs::{
    self, Attributes, Backing, File, FileOps, Inode, InodeOps, Location, Opened, Path, Shape,
};
use crate::wait::{WaitQueue, Watcher};
use crate::{CurrentTask, Kernel};

/// The offset that makes `preadv2` and `pwritev2` use the file's position.
const AT_POSITION: u64 = u64::MAX;

/// A standard stream, as the launcher hands it over.
pub struct StreamSource {
    pub shared: OwnedFd,
    /// For a pipe, a non-blocking open file of the same end that nobody else has, if the host lets
    /// the launcher make one.
    pub private: Option<OwnedFd>,
    /// Set for a socket whose connections the guest is to accept.
    pub listener: Option<Listener>,
}

impl From<OwnedFd> for StreamSource {
    fn from(shared: OwnedFd) -> Self {
        Self { shared, private: None, listener: None }
    }
}

/// One of a job's standard streams.
#[derive(Persist)]
#[persist(restored = Self::wake_watchers)]
pub struct HostStream {
    /// A restored stream leads to the log until a client attaches to it.
    #[persist(anew = RwLock::new(End::log(&from.blank, &from.log)?.into()))]
    end: RwLock<Arc<End>>,
    flags: OpenFlags,
    /// Whether the stream has offsets and never makes anyone wait.
    is_stored: bool,
    /// Notified when the stream may have got ready, whichever end it has.
    waiters: WaitQueue,
}

/// The open file of the host to which a stream leads.
struct End {
    host: Arc<HostFile>,
    /// Used for transfers, if present. Never polled, since it may have missed a FIFO's hang-up.
    private: Option<OwnedFd>,
    /// The host's number for the file system, if it is a regular file.
    disk: Option<u64>,
    /// Whether the host has refused `RWF_NOWAIT`. From then on, this lock spans each poll and the
    /// transfer that follows.
    must_poll: Mutex<bool, { rank::BUFFER }>,
    host_watch: Arc<HostWatch>,
    /// Whether this is the log that has taken the place of the caller's file.
    is_log: bool,
}

impl HostStream {
    /// Makes a file of the guest from a stream that is not a terminal. `/dev` must be there.
    pub fn open(task: &CurrentTask, source: StreamSource) -> Result<Arc<File>> {
        let StreamSource { shared: fd, private, listener } = source;
        if let Some(listener) = listener {
            return listener.open(task, fd);
        }
        let host = Arc::new(HostFile::new(fd));
        let status = stat(&host)?;
        let flags = OpenFlags::from_bits_truncate(fcntl_getfl(&host)?.bits())
            & (OpenFlags::ACCESS_MODE | OpenFlags::APPEND | OpenFlags::LARGEFILE);
        let kind = match FileType::from_mode(status.mode) {
            Some(FileType::Regular | FileType::BlockDevice) => FileType::Regular,
            Some(FileType::CharDevice) => FileType::CharDevice,
            Some(FileType::Directory) => return Err(Errno::EISDIR),
            _ => FileType::Fifo,
        };
        let device = DeviceId::decode(status.rdev as u32);
        let twin = MemoryDevice::ALL.into_iter().find(|(_, it)| it.id() == device);
        if let Some((name, _)) = twin.filter(|_| kind == FileType::CharDevice) {
            let path = format!("/dev/{name}");
            return vfs::open(task, Path::new(path.as_bytes()), flags, Mode::empty());
        }
        let waiters = WaitQueue::default();
        let end = End { private, ..End::new(task.kernel(), host, &status, waiters.clone()) };
        let is_stored = kind == FileType::Regular;
        let stream = Arc::new(Self { end: RwLock::new(end.into()), flags, is_stored, waiters });
        let fs = task.kernel().vfs().new_file_system("pipefs", raw::PIPEFS_MAGIC);
        let inode = Inode::new(&fs, status.ino, kind, Node(stream.clone()));
        let name = if kind == FileType::Fifo { "pipe" } else { "host" };
        let place = Location::nameless(task, format!("{name}:[{}]", status.ino).as_bytes(), inode);
        Ok(File::with_ops(place, flags, Handle { stream, shares_position: true }))
    }

    /// The stream behind `inode`, which is then opened by its own operations whatever its type.
    pub fn behind(inode: &Inode) -> Option<&Arc<Self>> {
        inode.downcast::<Node>().map(|node| &node.0)
    }

    /// Closes the caller's pipe or socket, for whose end the caller may be waiting. From now on reads
    /// find the end of the file, and writes are appended to `log`, a regular file.
    pub fn release(&self, kernel: &Kernel, log: &Arc<HostFile>) -> Result<()> {
        if !self.is_stored {
            self.replace_end(End::log(kernel, log)?);
        }
        Ok(())
    }

    /// Has a restored stream lead to `source`.
    pub fn attach(&self, kernel: &Kernel, source: StreamSource) -> Result<()> {
        let host = Arc::new(HostFile::new(source.shared));
        let status = stat(&host)?;
        let end = End::new(kernel, host, &status, self.waiters.clone());
        // The host cannot poll a device such as `/dev/null`, which behaves as the log does.
        let is_log = FileType::from_mode(status.mode) == Some(FileType::CharDevice);
        let end = End { private: source.private, is_log, ..end };
        end.can_wait().then(|| end.host_watch.queue());
        self.replace_end(end);
        Ok(())
    }

    fn replace_end(&self, end: End) {
        let _released = std::mem::replace(&mut *self.end.write(), end.into());
        self.waiters.notify_all();
    }

    fn wake_watchers(self: &Arc<Self>, from: &mut Loader) -> snapshot::Result<()> {
        let waiters = self.waiters.clone();
        from.later(Stage::Events, move |_| {
            waiters.notify_all();
            Ok(())
        });
        Ok(())
    }

    fn end(&self) -> Arc<End> {
        self.end.read().clone()
    }
}

impl End {
    fn log(kernel: &Kernel, log: &Arc<HostFile>) -> Result<Self> {
        Ok(Self {
            is_log: true,
            ..Self::new(kernel, log.clone(), &stat(log)?, WaitQueue::default())
        })
    }

    /// A restored stream may lead to another kind of file than the one that it began as.
    fn can_wait(&self) -> bool {
        !self.is_log && self.disk.is_none()
    }

    fn new(kernel: &Kernel, host: Arc<HostFile>, status: &Stat, waiters: WaitQueue) -> Self {
        Self {
            host_watch: HostWatch::new(kernel, host.clone(), waiters),
            host,
            private: None,
            disk: status.is_regular().then_some(status.dev),
            must_poll: Mutex::new(false),
            is_log: false,
        }
    }

    /// Runs `transfer`, which is told the most to write, so that it does not block: on the private
    /// file, with `RWF_NOWAIT`, or else once a poll has said that it will not. The host has that
    /// flag for sockets, and for pipes since Linux 6.4.
    fn without_waiting(
        &self,
        direction: Events,
        mut transfer: impl FnMut(BorrowedFd, ReadWriteFlags, usize) -> rustix::io::Result<usize>,
    ) -> Result<usize> {
        let mut transfer = |fd, flags, most| transfer(fd, flags, most).map_err(Errno::from);
        if let Some(private) = &self.private {
            return transfer(private.as_fd(), ReadWriteFlags::empty(), usize::MAX);
        }
        let mut must_poll = self.must_poll.lock();
        if !*must_poll {
            match transfer(self.host.as_fd(), ReadWriteFlags::NOWAIT, usize::MAX) {
                Err(Errno::EOPNOTSUPP) => *must_poll = true,
                done => return done,
            }
        }
        if host_readiness(&self.host, direction).is_empty() {
            return Err(Errno::EAGAIN);
        }
        // A successful poll guarantees room for only `PIPE_BUF` bytes.
        transfer(self.host.as_fd(), ReadWriteFlags::empty(), raw::PIPE_BUF as usize)
    }
}

/// A stream's inode. Any guest user may open it again, but only as the host opened it.
#[derive(Persist)]
pub(crate) struct Node(Arc<HostStream>);

impl InodeOps for Node {
    fn attributes(&self, task: &CurrentTask) -> Result<Attributes> {
        let status = stat(&self.0.end().host)?;
        let who = task.credentials();
        Ok(Attributes {
            mode: Mode::new(status.mode & 0o777 | 0o600),
            uid: who.uid.fs,
            gid: who.gid.fs,
            links: 1,
            size: status.size,
            blocks: status.blocks,
            device: DeviceId::decode(status.rdev as u32),
            accessed: status.atime,
            modified: status.mtime,
            changed: status.ctime,
            ..Attributes::default()
        })
    }

    fn open(&self, _: &CurrentTask, _: &Arc<Inode>, flags: OpenFlags) -> Opened {
        if !self.0.flags.access().contains(flags.access()) {
            return Err(Errno::EACCES);
        }
        Ok(Box::new(Handle { stream: self.0.clone(), shares_position: false }))
    }

    fn truncate(&self, _task: &CurrentTask, _this: &Arc<Inode>, size: u64) -> Result<()> {
        if !self.0.flags.can_write() {
            return Err(Errno::EACCES);
        }
        Ok(self.0.end().host.file().set_len(size)?)
    }
}

/// An open file of the guest.
#[derive(Persist)]
pub(crate) struct Handle {
    stream: Arc<HostStream>,
    /// False if it was opened again, through `/proc`.
    shares_position: bool,
}

impl FileOps for Handle {
    fn shape(&self) -> Shape {
        match (self.stream.is_stored, self.shares_position) {
            (true, true) => Shape::Shared,
            (true, false) => Shape::Seekable,
            (false, _) => Shape::Stream,
        }
    }

    fn read(&self, _: &CurrentTask, _: &File, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let end = self.stream.end();
        let mut host = end.host.file();
        match offset {
            _ if end.is_log => Ok(0),
            _ if !self.stream.is_stored && !end.can_wait() => Ok(host.read(buffer)?),
            _ if !self.stream.is_stored => end.without_waiting(Events::IN, |fd, flags, _| {
                preadv2(fd, &mut [IoSliceMut::new(buffer)], AT_POSITION, flags)
            }),
            Shape::SHARED_POSITION => Ok(host.read(buffer)?),
            _ => Ok(host.read_at(buffer, offset)?),
        }
    }

    fn write(&self, task: &CurrentTask, _: &File, offset: u64, bytes: &[u8]) -> Result<usize> {
        let end = self.stream.end();
        if let Some(disk) = end.disk {
            task.kernel().limits().check_write(disk, &end.host, None, bytes.len() as u64)?;
        }
        let mut host = end.host.file();
        match offset {
            _ if end.is_log || (!self.stream.is_stored && !end.can_wait()) => {
                Ok(host.write(bytes)?)
            }
            _ if !self.stream.is_stored => end.without_waiting(Events::OUT, |fd, flags, most| {
                let parts = [IoSlice::new(&bytes[..most.min(bytes.len())])];
                pwritev2(fd, &parts, AT_POSITION, flags)
            }),
            Shape::SHARED_POSITION => Ok(host.write(bytes)?),
            _ => Ok(host.write_at(bytes, offset)?),
        }
    }

    fn seek(&self, offset: i64, whence: Whence) -> Result<u64> {
        if !self.stream.is_stored {
            return Err(Errno::ESPIPE);
        }
        let end = self.stream.end();
        let mut host = end.host.file();
        let size = || Ok::<_, Errno>(stat(&end.host)?.size as i64);
        let target = match whence {
            Whence::Start => SeekFrom::Start(offset as u64),
            Whence::Current => SeekFrom::Current(offset),
            Whence::End => SeekFrom::End(offset),
            Whence::Data | Whence::Hole if !(0..size()?).contains(&offset) => {
                return Err(Errno::ENXIO);
            }
            Whence::Data => SeekFrom::Start(offset as u64),
            Whence::Hole => SeekFrom::End(0),
        };
        Ok(host.seek(target)?)
    }

    fn readiness(&self, _task: &CurrentTask) -> Events {
        host_readiness(&self.stream.end().host, Events::READABLE | Events::WRITABLE)
    }

    fn watch(&self, _task: &CurrentTask, watcher: &mut Watcher) {
        let end = self.stream.end();
        if !self.stream.is_stored {
            watcher.watch(if end.can_wait() {
                end.host_watch.queue()
            } else {
                &self.stream.waiters
            });
        }
    }

    fn ioctl(&self, task: &CurrentTask, _: &File, request: u32, arg: GuestAddr) -> Result<u64> {
        if request != ioctl::FIONREAD {
            return Err(Errno::ENOTTY);
        }
        let end = self.stream.end();
        let len = if end.is_log { 0 } else { ioctl_fionread(&end.host)? };
        task.write(arg.into(), &(len as u32)).map(|()| 0)
    }

    fn backing(&self, _task: &CurrentTask, _file: &File) -> Result<Backing> {
        let host = self.stream.is_stored.then(|| self.stream.end().host.clone());
        host.map(Backing::Host).ok_or(Errno::ENODEV)
    }

    fn sync(&self, _task: &CurrentTask, _file: &File, _data_only: bool) -> Result<()> {
        Ok(self.stream.end().host.file().sync_all()?)
    }
}
