//! A pipe on which one process tells the writer of the audit log what has happened.
//!
//! An entry is its length, and then its time and contents. Nothing is ever dropped: a process that is
//! ahead of the log waits.

use std::fs::File;
use std::io::{self, Write};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::client::lock;

/// More than all the arguments of a program.
const MAX_ENTRY: usize = 16 << 20;

/// The end that is written. Its lock is a leaf.
pub struct Journal<T>(Mutex<File>, PhantomData<fn(T)>);

impl<T: Serialize + DeserializeOwned> Journal<T> {
    pub fn new(pipe: OwnedFd) -> Self {
        Self(Mutex::new(pipe.into()), PhantomData)
    }

    pub fn descriptor(&self) -> RawFd {
        lock(&self.0).as_raw_fd()
    }

    /// If the reader has gone, the launcher is about to end the sandbox.
    pub fn record(&self, entry: &T) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let Ok(bytes) = postcard::to_stdvec(&(time, entry)) else { return };
        let len = (bytes.len() as u32).to_le_bytes();
        let _ = lock(&self.0).write_all(&[&len[..], &bytes].concat());
    }

    /// Takes the first entry off what has been read, if it is whole. Its time is since 1970.
    pub fn take(bytes: &mut &[u8]) -> io::Result<Option<(Duration, T)>> {
        let Some((len, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(*len) as usize;
        let malformed = || io::Error::from_raw_os_error(nix::libc::EPROTO);
        match rest.split_at_checked(len) {
            _ if len > MAX_ENTRY => Err(malformed()),
            Some((entry, rest)) => {
                *bytes = rest;
                postcard::from_bytes(entry).map(Some).map_err(|_| malformed())
            }
            None => Ok(None),
        }
    }
}
