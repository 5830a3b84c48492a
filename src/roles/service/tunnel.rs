//! Carries bytes between a call's socket and a server of the guest.

use std::ops::Range;

use ravelin_abi::Errno;
use ravelin_abi::fs::TransferFlags;
use ravelin_abi::poll::Events;
use ravelin_abi::socket::Shutdown;
use ravelin_sentry::CurrentTask;
use ravelin_sentry::net::{self, Socket};
use ravelin_sentry::vfs::File;

use super::line::Line;
use crate::serve::wire::Reply;

const BUFFER: usize = 32 << 10;

/// Lasts until the guest has sent all, or the server has gone.
pub fn serve(clerk: &CurrentTask, port: u16, may_be_local: bool, line: &Line) -> Reply<()> {
    let guest = net::visit(clerk, port, may_be_local)?;
    line.accept(())?;
    let (mut inward, mut outward) = (Flow::new(&line.file, &guest), Flow::new(&guest, &line.file));
    let mut is_shut = false;
    let subscribe =
        |watcher: &mut _| [&guest, &line.file].iter().for_each(|it| it.watch(clerk, watcher));
    // A refusal would be taken for the guest's bytes.
    let _ = clerk.block_on(None, subscribe, || {
        while !outward.has_ended && (inward.step(clerk) | outward.step(clerk)) {
            if inward.has_ended && !std::mem::replace(&mut is_shut, true) {
                let _ = Socket::of(&guest)?.shutdown(Shutdown::WRITE);
            }
        }
        let is_over = outward.has_ended || line.file.readiness(clerk).contains(Events::HUP);
        if is_over { Ok(()) } else { Err(Errno::EAGAIN) }
    });
    Ok(())
}

struct Flow<'a> {
    from: &'a File,
    to: &'a File,
    buffer: Vec<u8>,
    unsent: Range<usize>,
    has_ended: bool,
}

impl<'a> Flow<'a> {
    fn new(from: &'a File, to: &'a File) -> Self {
        Self { from, to, buffer: vec![0; BUFFER], unsent: 0..0, has_ended: false }
    }

    /// Reads or writes once without waiting, and says whether that has changed anything.
    fn step(&mut self, clerk: &CurrentTask) -> bool {
        if self.has_ended {
            return false;
        }
        let moved = if self.unsent.is_empty() {
            let read = self.from.read_chunk(clerk, None, &mut self.buffer, false);
            read.inspect(|&len| self.unsent = 0..len)
        } else {
            let flags = TransferFlags::NOWAIT | TransferFlags::NOSIGNAL;
            let written =
                self.to.write_chunk(clerk, None, &self.buffer[self.unsent.clone()], flags);
            written.inspect(|&len| self.unsent.start += len)
        };
        self.has_ended = !matches!(moved, Ok(1..) | Err(Errno::EAGAIN));
        moved != Err(Errno::EAGAIN)
    }
}
