//! Making pipes, and splicing.

use ravelin_abi::fs::IoVec;
use ravelin_abi::poll::{PipeFlags, SpliceFlags};
use ravelin_sentry::pipe::{self, Pipe};
use ravelin_sentry::vfs::{CopyEnd, UserBuffers};

use super::{install_pair, open_flags};
use crate::prelude::*;

pub fn pipe(task: &CurrentTask, fds: UserPtr<[Fd; 2]>) -> Result<()> {
    pipe2(task, fds, PipeFlags::empty())
}

pub fn pipe2(task: &CurrentTask, fds: UserPtr<[Fd; 2]>, flags: PipeFlags) -> Result<()> {
    let flags = open_flags(flags);
    install_pair(task, fds, Pipe::open(task, flags)?, flags)
}

pub fn splice(
    task: &CurrentTask,
    from: Fd,
    from_offset: UserPtr<u64>,
    to: Fd,
    to_offset: UserPtr<u64>,
    len: usize,
    flags: SpliceFlags,
) -> Result<usize> {
    if len == 0 {
        return Ok(0);
    }
    let (source, target) = (task.files().get(from)?, task.files().get(to)?);
    let end = |file, offset| task.read_optional(offset).map(|offset| CopyEnd { file, offset });
    let (mut from, mut to) = (end(&source, from_offset)?, end(&target, to_offset)?);
    let count = pipe::splice(task, &mut from, &mut to, len, may_wait(flags))?;
    task.write_optional(from_offset, &from.offset.unwrap_or(0))?;
    task.write_optional(to_offset, &to.offset.unwrap_or(0)).and(Ok(count))
}

pub fn tee(task: &CurrentTask, from: Fd, to: Fd, len: usize, flags: SpliceFlags) -> Result<usize> {
    if len == 0 {
        return Ok(0);
    }
    pipe::tee(task, &*task.files().get(from)?, &*task.files().get(to)?, len, may_wait(flags))
}

pub fn vmsplice(
    task: &CurrentTask,
    fd: Fd,
    vectors: UserPtr<IoVec>,
    count: usize,
    flags: SpliceFlags,
) -> Result<usize> {
    let file = task.files().get(fd)?;
    pipe::vmsplice(task, &file, UserBuffers::vector(task, vectors, count)?, may_wait(flags))
}

fn may_wait(flags: SpliceFlags) -> bool {
    !flags.contains(SpliceFlags::NONBLOCK)
}
