//! The Sentry's end of a call's socket. It is a file of the kernel, so that a clerk can wait for it
//! and for a guest's file at once.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ravelin_abi::fs::TransferFlags;
use ravelin_abi::{Errno, Result};
use ravelin_sentry::CurrentTask;
use ravelin_sentry::dev::{HostStream, StreamSource};
use ravelin_sentry::vfs::File;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::launch::channel::encode;
use crate::serve::wire::{self, Reply};

pub struct Line<'a> {
    clerk: &'a CurrentTask,
    pub file: Arc<File>,
}

impl<'a> Line<'a> {
    pub fn open(clerk: &'a CurrentTask, socket: OwnedFd) -> Result<Self> {
        let file = HostStream::open(clerk, StreamSource { shared: socket, private: None })?;
        Ok(Self { clerk, file })
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        postcard::from_bytes(&self.receive_bytes()?).map_err(|_| Errno::EPROTO)
    }

    pub fn receive_bytes(&self) -> Result<Vec<u8>> {
        let mut len = [0; 4];
        self.fill(&mut len)?;
        let mut bytes = vec![0; u32::from_le_bytes(len) as usize];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&self, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            match self.file.read_chunk(self.clerk, None, buffer, true)? {
                0 => return Err(Errno::EPIPE),
                len => buffer = &mut buffer[len..],
            }
        }
        Ok(())
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        self.send_bytes(&encode(message))
    }

    pub fn send_bytes(&self, bytes: &[u8]) -> Result<()> {
        write_all(self.clerk, &self.file, &wire::frame(bytes))
    }

    /// Sends a reply that is no refusal.
    pub fn accept(&self, answer: impl Serialize) -> Result<()> {
        self.send(&Reply::Ok(answer))
    }

    /// Sends the refusal, if that is how a call has ended.
    pub fn conclude(&self, outcome: Reply<()>) -> Result<()> {
        if outcome.is_err() { self.send(&outcome) } else { Ok(()) }
    }
}

pub fn write_all(clerk: &CurrentTask, file: &File, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        match file.write_chunk(clerk, None, bytes, TransferFlags::NOSIGNAL)? {
            0 => return Err(Errno::EIO),
            len => bytes = &bytes[len..],
        }
    }
    Ok(())
}
