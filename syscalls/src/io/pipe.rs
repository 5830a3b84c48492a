//! Making pipes.

use ravelin_abi::poll::PipeFlags;
use ravelin_sentry::pipe::Pipe;

use super::{install_pair, open_flags};
use crate::prelude::*;

pub fn pipe(task: &CurrentTask, fds: UserPtr<[Fd; 2]>) -> Result<()> {
    pipe2(task, fds, PipeFlags::empty())
}

pub fn pipe2(task: &CurrentTask, fds: UserPtr<[Fd; 2]>, flags: PipeFlags) -> Result<()> {
    let flags = open_flags(flags);
    install_pair(task, fds, Pipe::open(task, flags)?, flags)
}
