//! The Sentry's end of a call that a kernel task serves. It is a file of the kernel, so that the task
//! can wait for it and for a guest's file at once.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ravelin_abi::Result;
use ravelin_sentry::CurrentTask;
use ravelin_sentry::dev::{HostStream, StreamSource};
use ravelin_sentry::vfs::File;
use ravelin_wire::{decode, encode, frame};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{MAX_REQUEST, Outcome};
use crate::sentry::files::write_all;

pub struct CallSocket<'a> {
    task: &'a CurrentTask,
    pub file: Arc<File>,
}

impl<'a> CallSocket<'a> {
    pub fn open(task: &'a CurrentTask, socket: OwnedFd) -> Result<Self> {
        let file = HostStream::open(task, StreamSource::from(socket))?;
        Ok(Self { task, file })
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Outcome<T> {
        Ok(decode(&self.receive_bytes()?)?)
    }

    pub fn receive_bytes(&self) -> Outcome<Vec<u8>> {
        self.task.allow_freeze();
        Ok(frame::Reader::new(MAX_REQUEST).read(self)?)
    }

    pub fn send(&self, message: &impl Serialize) -> Outcome<()> {
        self.send_bytes(&encode(message))
    }

    pub fn send_bytes(&self, bytes: &[u8]) -> Outcome<()> {
        self.task.allow_freeze();
        Ok(write_all(self.task, &self.file, &frame::of(bytes))?)
    }

    /// Sends a successful reply.
    pub fn accept(&self, answer: impl Serialize) -> Outcome<()> {
        self.send(&Outcome::Ok(answer))
    }

    /// Sends the failure, if the call has failed.
    pub fn conclude(&self, outcome: Outcome<()>) -> Outcome<()> {
        outcome.or_else(|failure| self.send(&Outcome::<()>::Err(failure)))
    }
}

impl Read for &CallSocket<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.file.read_chunk(self.task, None, buffer, true)?)
    }
}
