//! Open host files.

use std::sync::Arc;

use ravelin_abi::fs::AllocateFlags;
use ravelin_abi::{Errno, Result};
use ravelin_gofer::{Handle, Opened};
use ravelin_platform::HostFile;

use super::Node;
use crate::CurrentTask;
use crate::fs::host_io;
use crate::vfs::{Attributes, Backing, File, FileOps, Shape};

/// A descriptor that can write. It is never cached, since the host could not run the file meanwhile.
pub struct Writer {
    pub file: Arc<HostFile>,
    /// Names the file to the gofer even once it is unlinked.
    pub handle: Option<Handle>,
}

impl Writer {
    pub fn new(opened: Opened) -> Arc<Self> {
        Arc::new(Self { file: Arc::new(HostFile::new(opened.fd)), handle: opened.handle })
    }
}

pub enum OpenFile {
    Reader(Arc<HostFile>),
    Writer(Arc<Writer>),
}

impl OpenFile {
    fn host_file(&self) -> &Arc<HostFile> {
        match self {
            Self::Reader(file) => file,
            Self::Writer(writer) => &writer.file,
        }
    }
}

impl FileOps for OpenFile {
    fn shape(&self) -> Shape {
        Shape::Seekable
    }

    fn read(&self, _: &CurrentTask, _: &File, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        host_io::read(self.host_file(), offset, buffer)
    }

    fn write(&self, _: &CurrentTask, _: &File, offset: u64, bytes: &[u8]) -> Result<usize> {
        host_io::write(self.host_file(), offset, bytes)
    }

    fn append(&self, _: &CurrentTask, _: &File, bytes: &[u8]) -> Result<(u64, usize)> {
        host_io::append(self.host_file(), bytes)
    }

    fn next_extent(&self, _: &File, offset: u64, _size: u64, hole: bool) -> Result<u64> {
        host_io::next_extent(self.host_file(), offset, hole)
    }

    fn attributes(&self, _: &CurrentTask, file: &File) -> Result<Attributes> {
        file.inode().downcast::<Node>().ok_or(Errno::EIO)?.attributes_of(self.host_file())
    }

    fn backing(&self, _: &CurrentTask, _: &File) -> Result<Backing> {
        Ok(Backing::Host(self.host_file().clone()))
    }

    fn sync(&self, _: &CurrentTask, _: &File, data_only: bool) -> Result<()> {
        host_io::sync(self.host_file(), data_only)
    }

    fn allocate(
        &self,
        _: &CurrentTask,
        _: &File,
        mode: AllocateFlags,
        at: u64,
        len: u64,
    ) -> Result<()> {
        host_io::allocate(self.host_file(), mode, at, len)
    }
}
