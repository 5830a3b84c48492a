//! Passing descriptors over Unix sockets.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::cmsg_space;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, RecvMsg, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

/// Linux's `SCM_MAX_FD`: the most descriptors in one message.
const MAX_FILES: usize = 253;

/// Sends a short message with descriptors. Fails with `WouldBlock` if the socket is full.
pub fn send_with(socket: impl AsFd, bytes: &[u8], files: &[BorrowedFd]) -> io::Result<()> {
    Ok(send_message(socket, bytes, files, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?)
}

/// `sendmsg` with exactly these flags.
pub fn send_message(
    socket: impl AsFd,
    bytes: &[u8],
    files: &[BorrowedFd],
    flags: SendFlags,
) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(Errno::TOOMANYREFS);
    }
    retry_on_intr(|| sendmsg(&socket, &[IoSlice::new(bytes)], &mut control, flags)).map(drop)
}

/// Room for a message of up to `len` bytes, which takes memory only as far as it is used.
pub fn buffer(len: usize) -> Vec<u8> {
    // The allocator maps a block of this size afresh. A smaller one it would fill with zeroes.
    const MAPPED: usize = 256 << 10;
    let mut buffer = vec![0; len.max(MAPPED)];
    buffer.truncate(len);
    buffer
}

/// `recvmsg`. The host discards the descriptors for which `space` has no room.
pub fn receive_message(
    socket: impl AsFd,
    buffer: &mut [u8],
    space: &mut [MaybeUninit<u8>],
) -> Result<(RecvMsg, Vec<OwnedFd>), Errno> {
    let (mut parts, mut control) = ([IoSliceMut::new(buffer)], RecvAncillaryBuffer::new(space));
    let flags = RecvFlags::CMSG_CLOEXEC;
    let received = retry_on_intr(|| recvmsg(&socket, &mut parts, &mut control, flags))?;
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights);
        }
    }
    Ok((received, files))
}

/// Gives the length of the message, and its descriptors if the caller `takes_files`.
pub fn receive(
    socket: impl AsFd,
    buffer: &mut [u8],
    takes_files: bool,
) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_FILES))];
    loop {
        match receive_message(&socket, buffer, if takes_files { &mut space } else { &mut [] }) {
            // A peer that exits with unread messages causes one reset, ahead of its last message.
            Err(Errno::CONNRESET) => {}
            received => return Ok(received.map(|(message, files)| (message.bytes, files))?),
        }
    }
}

/// Sends any number of descriptors on a stream, in batches. Each batch rides on one byte, which is
/// 1 if another batch follows.
pub fn send_files(stream: impl AsFd, mut files: &[BorrowedFd]) -> io::Result<()> {
    while let Some(batch) = files.split_off(..MAX_FILES) {
        send_with(&stream, &[1], batch)?;
    }
    send_with(stream, &[0], files)
}

/// Receives what [`send_files`] has sent. The peer must be trusted.
pub fn receive_files(stream: impl AsFd) -> io::Result<Vec<OwnedFd>> {
    let (mut files, mut has_more) = (Vec::new(), [1]);
    while has_more == [1] {
        match receive(&stream, &mut has_more, true)? {
            (0, _) => return Err(io::ErrorKind::UnexpectedEof.into()),
            (_, batch) => files.extend(batch),
        }
    }
    Ok(files)
}
