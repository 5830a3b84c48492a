//! Open regular files of tmpfs and of the overlay.

use std::sync::Arc;

use ravelin_abi::fs::AllocateFlags;
use ravelin_abi::{Errno, Result};
use ravelin_platform::HostFile;

use super::Contents;
use super::node::{Body, Node};
use crate::CurrentTask;
use crate::fs::host_io;
use crate::vfs::{Attributes, Backing, File, FileOps, InodeOps, Shape};

pub struct OpenFile {
    /// The host's file or a blob, if that was opened. It is read until somebody copies the node up.
    pub lower: Option<Arc<HostFile>>,
}

impl OpenFile {
    fn lower(&self) -> Result<&Arc<HostFile>> {
        self.lower.as_ref().ok_or(Errno::EIO)
    }
}

fn modify<T>(
    task: &CurrentTask,
    file: &File,
    change: impl FnOnce(&mut Contents, u64) -> Result<T>,
) -> Result<T> {
    Node::of(file.inode())?.state.write().modify(task, change)
}

impl FileOps for OpenFile {
    fn shape(&self) -> Shape {
        Shape::Seekable
    }

    fn is_stored(&self) -> bool {
        true
    }

    fn read(
        &self,
        task: &CurrentTask,
        file: &File,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<usize> {
        let node = Node::of(file.inode())?;
        let state = node.state.read();
        let Body::File(contents) = &state.body else {
            drop(state);
            return host_io::read(self.lower()?, offset, buffer);
        };
        let count = contents.read(offset, buffer)?;
        let is_recorded = state.attributes.is_some_and(|own| file.records_access(&own));
        drop(state);
        if is_recorded {
            node.accessed(task);
        }
        Ok(count)
    }

    fn write(&self, task: &CurrentTask, file: &File, offset: u64, bytes: &[u8]) -> Result<usize> {
        modify(task, file, |contents, room| contents.write_within(task, offset, bytes, room))
    }

    fn append(&self, task: &CurrentTask, file: &File, bytes: &[u8]) -> Result<(u64, usize)> {
        modify(task, file, |contents, room| {
            Ok((contents.size(), contents.write_within(task, contents.size(), bytes, room)?))
        })
    }

    fn next_extent(&self, file: &File, offset: u64, _size: u64, hole: bool) -> Result<u64> {
        match &Node::of(file.inode())?.state.read().body {
            Body::File(contents) => contents.next_extent(offset, hole),
            _ => host_io::next_extent(self.lower()?, offset, hole),
        }
    }

    fn attributes(&self, task: &CurrentTask, file: &File) -> Result<Attributes> {
        let node = Node::of(file.inode())?;
        match &self.lower {
            Some(lower) if node.state.read().attributes.is_none() => {
                node.lower()?.attributes_of(lower)
            }
            _ => node.attributes(task),
        }
    }

    fn backing(&self, task: &CurrentTask, file: &File) -> Result<Backing> {
        Ok(Backing::Host(match &mut Node::of(file.inode())?.state.write().body {
            Body::File(contents) => contents.for_mapping(task, file.flags().can_write())?,
            _ => self.lower()?.clone(),
        }))
    }

    /// Nothing here outlives the sandbox, so there is nothing to make durable.
    fn sync(&self, _: &CurrentTask, _: &File, _data_only: bool) -> Result<()> {
        Ok(())
    }

    fn allocate(
        &self,
        task: &CurrentTask,
        file: &File,
        mode: AllocateFlags,
        at: u64,
        len: u64,
    ) -> Result<()> {
        modify(task, file, |contents, room| {
            match mode.contains(AllocateFlags::PUNCH_HOLE) || contents.fitting(at, len, room) == len
            {
                true => contents.allocate(task, mode, at, len),
                false => Err(Errno::ENOSPC),
            }
        })
    }
}
