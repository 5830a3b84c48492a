//! Urgent data: "Sockets API" in tcp(7).
//!
//! The urgent byte travels in the stream like any other. Reads stop short of it, and the next one
//! skips it unless the socket has `SO_OOBINLINE`.

use ravelin_abi::{Errno, Result};

use super::endpoint::{Endpoint, State};
use super::queue::{Delivery, Request};

/// Where the last urgent byte is in a queue.
#[derive(Clone, Copy)]
pub struct Mark {
    /// How many bytes come before it.
    ahead: usize,
    /// The byte, until it is received out of band.
    byte: Option<u8>,
}

impl State {
    /// Makes `byte`, which is about to be queued, the urgent one. The one before becomes ordinary
    /// data, unless the reader has got as far as that.
    pub fn mark_urgent(&mut self, byte: u8, is_inline: bool) {
        self.pass_mark(is_inline);
        self.mark = Some(Mark { ahead: self.queue.len(), byte: Some(byte) });
    }

    pub fn has_urgent_byte(&self) -> bool {
        self.mark.is_some_and(|mark| mark.byte.is_some())
    }

    pub fn is_at_mark(&self) -> bool {
        self.mark.is_some_and(|mark| mark.ahead == 0)
    }

    /// How many bytes there are to read. With `up_to_mark`, how many the next read can give.
    pub fn ordinary_len(&self, up_to_mark: bool) -> usize {
        match self.mark {
            Some(mark) if up_to_mark => mark.ahead,
            _ => self.queue.len() - usize::from(self.is_at_mark()),
        }
    }

    fn pass_mark(&mut self, is_inline: bool) {
        if self.mark.take_if(|mark| mark.ahead == 0).is_some() && !is_inline {
            self.queue.take_bytes(Request { limit: 1, minimum: 1, peek: false }, false);
        }
    }

    /// Takes bytes from a stream that has a mark.
    pub(super) fn take_around_mark(
        &mut self,
        request: Request,
        is_inline: bool,
    ) -> Option<Delivery> {
        let Mark { ahead, byte } = self.mark?;
        if ahead > 0 {
            let delivery = self
                .queue
                .take_bytes(Request { limit: request.limit.min(ahead), ..request }, false)?;
            let taken = if request.peek { 0 } else { delivery.bytes.len() };
            self.mark = Some(Mark { ahead: ahead - taken, byte });
            return Some(delivery);
        }
        if !request.peek {
            self.pass_mark(is_inline);
            return self.queue.take_bytes(request, false);
        }
        let skipped = usize::from(!is_inline);
        let request = Request { limit: request.limit + skipped, ..request };
        let bytes = self.queue.take_bytes(request, false)?.bytes.split_off(skipped);
        (!bytes.is_empty()).then(|| Delivery {
            full_len: bytes.len(),
            bytes,
            ..Delivery::default()
        })
    }
}

impl Endpoint {
    /// `recv` with `MSG_OOB`, which never waits.
    pub fn receive_urgent(&self, peek: bool) -> Result<u8> {
        let is_inline = self.options.lock().keeps_urgent_inline;
        let mut state = self.lock();
        let mark = state.mark.as_mut().filter(|_| !is_inline).ok_or(Errno::EINVAL)?;
        if peek { mark.byte } else { mark.byte.take() }.ok_or(Errno::EINVAL)
    }
}
