//! Hands a host file to a stub, over a socket whose other end all stubs hold.
//!
//! Only an injected call can receive from it. One file at a time is in flight, and none is left
//! there for the next stub to find.

use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;

use nix::sys::socket::{self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType};
use ravelin_abi::{Errno, Result};
use zerocopy::IntoBytes;

use crate::HostFile;
use crate::stub::{HostCall, HostProcess, fd, layout, lock};

pub struct Handover {
    sending: Mutex<OwnedFd>,
    receiving: OwnedFd,
}

impl Handover {
    pub fn new() -> Result<Self> {
        // Unlike a datagram socket, this kind cannot be aimed elsewhere by an address in `sendmsg`.
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let (sending, receiving) =
            socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        Ok(Self { sending: Mutex::new(sending), receiving })
    }

    pub fn stubs_end(&self) -> impl AsFd {
        &self.receiving
    }

    pub fn sentrys_end(&self) -> RawFd {
        lock(&self.sending).as_raw_fd()
    }

    /// Puts `file` at [`fd::FILE`] of the stub in which `inject` makes calls.
    pub fn hand_in(
        &self,
        file: &HostFile,
        process: &HostProcess,
        mut inject: impl FnMut(HostCall) -> Result<u64>,
    ) -> Result<()> {
        // A `msghdr` with no data, followed by room for one descriptor.
        const CONTROL: u64 = 64;
        let header: [u64; 7] = [0, 0, 0, 0, layout::SCRATCH.0 + CONTROL, 24, 0];
        process.write(layout::SCRATCH, header.as_bytes())?;
        // The file arrives at the lowest free number.
        let _ = inject(HostCall::new(libc::SYS_close, [fd::FILE]));

        let sending = lock(&self.sending);
        let (data, files) = ([IoSlice::new(&[])], [file.as_fd().as_raw_fd()]);
        let control = [ControlMessage::ScmRights(&files)];
        socket::sendmsg::<()>(sending.as_raw_fd(), &data, &control, MsgFlags::empty(), None)?;
        let received = inject(HostCall::new(libc::SYS_recvmsg, [fd::HANDOVER, layout::SCRATCH.0]));
        if received.is_err() {
            let _ = nix::unistd::read(&self.receiving, &mut [0]);
        }
        received
            .map(drop)
            .map_err(|errno| if errno == Errno::ESRCH { errno } else { Errno::ENOMEM })
    }
}
