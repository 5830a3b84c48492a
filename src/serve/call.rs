//! The server's end of [calls](super::wire) to a Sentry.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream as HostStream;
use std::sync::Arc;

use hyper::body::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::{UnixDatagram, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::{Error, Kind, Result};
use super::sandbox::Sandbox;
use super::wire::{self, Action, MAX_FRAME, Reply, Request, Ring};
use crate::launch::channel::{encode, send_with, socket_pair};

/// How many of each one sandbox may have at once. Each takes a thread of its Sentry, and descriptors
/// of the server.
const MOST_PROGRAMS: usize = 512;
const MOST_WATCHES: usize = 64;
const MOST_FILE_CALLS: usize = 512;
const MOST_CONNECTIONS: usize = 512;

/// The way to one Sentry.
pub struct Bell {
    /// Tokio has no type for a socket of packets. This one only serves to wait for room.
    socket: UnixDatagram,
    programs: Arc<Semaphore>,
    watches: Arc<Semaphore>,
    file_calls: Arc<Semaphore>,
    connections: Arc<Semaphore>,
}

/// One call's share of what its sandbox may have.
pub type Place = Option<OwnedSemaphorePermit>;

/// Dropping it cancels it, though a program lives on.
pub struct Call {
    sandbox: Arc<Sandbox>,
    stream: BufReader<UnixStream>,
    place: Place,
}

impl Bell {
    /// Also gives the Sentry's end.
    pub fn new() -> Result<(Self, OwnedFd)> {
        let pair = socket_pair();
        let (ours, theirs) = pair.map_err(|failure| Kind::Internal.because(failure.message))?;
        rustix::io::ioctl_fionbio(&ours, true).map_err(io::Error::from)?;
        let socket = UnixDatagram::from_std(ours.into())?;
        let [programs, watches, file_calls, connections] =
            [MOST_PROGRAMS, MOST_WATCHES, MOST_FILE_CALLS, MOST_CONNECTIONS]
                .map(|most| Arc::new(Semaphore::new(most)));
        Ok((Self { socket, programs, watches, file_calls, connections }, theirs))
    }

    /// What lasts is refused when there are too many, and what passes waits for its turn. Nothing
    /// keeps a sandbox from being paused, or a program from being killed.
    async fn place_for(&self, request: &Request) -> Result<Place> {
        let (places, most, what) = match request {
            Request::Run(_) => (&self.programs, MOST_PROGRAMS, "commands"),
            Request::File { action: Action::Watch { .. }, .. } => {
                (&self.watches, MOST_WATCHES, "watches")
            }
            Request::File { .. } => return Ok(self.file_calls.clone().acquire_owned().await.ok()),
            Request::Dial { .. } => return Ok(self.connections.clone().acquire_owned().await.ok()),
            _ => return Ok(None),
        };
        places.clone().try_acquire_owned().map(Some).map_err(|_| {
            Kind::Exhausted.because(format_args!("the sandbox has {most} {what} already; end some"))
        })
    }

    async fn ring(&self, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let send = || Ok(send_with(self.socket.as_fd(), &Ring::Call, files)?);
        self.socket.async_io(Interest::WRITABLE, send).await
    }
}

impl Sandbox {
    /// `streams` go to the Sentry with it.
    pub async fn call(self: &Arc<Self>, request: &Request, streams: Vec<OwnedFd>) -> Result<Call> {
        let place = self.bell.place_for(request).await?;
        let (ours, theirs) = HostStream::pair()?;
        ours.set_nonblocking(true)?;
        // As a rule all of it fits, and the Sentry's thread need not wait for it.
        let frame = wire::frame(&encode(request));
        let sent = io::Write::write(&mut &ours, &frame)?;
        let stream = BufReader::new(UnixStream::from_std(ours)?);
        let mut call = Call { sandbox: self.clone(), stream, place };
        let files: Vec<_> =
            [theirs.as_fd()].into_iter().chain(streams.iter().map(AsFd::as_fd)).collect();
        let rung = self.bell.ring(&files).await;
        drop((theirs, streams));
        match rung {
            Ok(()) => call.write(&frame[sent..]).await.map(|()| call),
            Err(_) => Err(self.lost().await),
        }
    }

    /// For a call that has just one reply.
    pub async fn ask<T: DeserializeOwned>(self: &Arc<Self>, request: &Request) -> Result<T> {
        self.call(request, Vec::new()).await?.reply().await
    }
}

impl Call {
    pub async fn reply<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(self.receive::<Reply<T>>().await??)
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        postcard::from_bytes(&self.receive_bytes().await?).map_err(|_| nonsense())
    }

    pub async fn receive_bytes(&mut self) -> Result<Bytes> {
        let Ok(len) = self.stream.read_u32_le().await else {
            return Err(self.sandbox.lost().await);
        };
        if len as usize > MAX_FRAME {
            return Err(nonsense());
        }
        let mut bytes = vec![0; len as usize];
        match self.stream.read_exact(&mut bytes).await {
            Ok(_) => Ok(bytes.into()),
            Err(_) => Err(self.sandbox.lost().await),
        }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.send_bytes(&encode(message)).await
    }

    pub async fn send_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.write(&wire::frame(bytes)).await
    }

    /// A Sentry that has stopped listening may have said why.
    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        match self.stream.write_all(bytes).await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.reply::<()>().await.err().unwrap_or_else(nonsense)),
        }
    }

    pub fn into_parts(self) -> (BufReader<UnixStream>, Place) {
        (self.stream, self.place)
    }
}

pub fn nonsense() -> Error {
    Kind::Internal.because("the sandbox's kernel has answered with nonsense")
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::launch::channel::Channel;

    /// What the server makes of these bytes from a Sentry that then says no more.
    fn reply_to(bytes: &[u8]) -> Result<u32> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let (bell, sentry) = Bell::new()?;
            let sandbox = Arc::new(Sandbox::new("id".into(), Default::default(), bell));
            let mut call = sandbox.call(&Request::Measure, Vec::new()).await?;
            let (Ring::Call, mut files) = Channel::<(), Ring>::from(sentry).receive_with().unwrap();
            let mut line = HostStream::from(files.remove(0));
            line.write_all(bytes)?;
            call.reply().await
        })
    }

    #[test]
    fn a_reply_that_is_too_long_or_malformed_is_refused_unread() {
        assert_eq!(reply_to(&wire::frame(&encode(&Reply::Ok(7_u32)))).unwrap(), 7);
        for bytes in [u32::MAX.to_le_bytes().into(), wire::frame(&[9]), wire::frame(&[])] {
            assert_eq!(reply_to(&bytes).unwrap_err().message, nonsense().message);
        }
    }
}
