//! Pipes, sockets, and the calls that wait for files.

mod epoll;
mod event;
mod message;
mod pipe;
mod poll;
mod socket;

use std::sync::Arc;
use std::time::Duration;

use ravelin_abi::fs::OpenFlags;
use ravelin_abi::poll::{
    EpollFlags, EventFdFlags, NewFileFlags, PipeFlags, SpliceFlags, TimerFdSetFlags,
};
use ravelin_abi::signal::SigSet;
use ravelin_abi::socket::MessageFlags;
use ravelin_sentry::time::Instant;
use ravelin_sentry::vfs::File;

use crate::prelude::*;

pub const TABLE: &[crate::Entry] = syscalls! {
    pipe => full(pipe::pipe),
    pipe2 => full(pipe::pipe2),
    splice => partial(pipe::splice, "a standard stream of the host does not count as a pipe"),
    tee => partial(pipe::tee, "as splice"),
    vmsplice => partial(pipe::vmsplice, "as splice; it copies, so later changes to the memory do not show"),

    poll => full(poll::poll),
    ppoll => full(poll::ppoll),
    select => full(poll::select),
    pselect6 => full(poll::pselect6),

    epoll_create => full(epoll::create),
    epoll_create1 => full(epoll::create1),
    epoll_ctl => full(epoll::control),
    epoll_wait => full(epoll::wait),
    epoll_pwait => full(epoll::pwait),
    epoll_pwait2 => full(epoll::pwait2),

    eventfd => full(event::eventfd),
    eventfd2 => full(event::eventfd2),
    signalfd => full(event::signalfd),
    signalfd4 => full(event::signalfd4),
    timerfd_create => full(event::timerfd_create),
    timerfd_settime => partial(event::timerfd_settime, "a step of the host's clock neither moves nor cancels a timer"),
    timerfd_gettime => full(event::timerfd_gettime),

    socket => partial(socket::socket, "Unix sockets, and TCP and UDP on loopback; other families return EAFNOSUPPORT"),
    socketpair => full(socket::socketpair),
    bind => full(socket::bind),
    connect => full(socket::connect),
    listen => full(socket::listen),
    accept => full(socket::accept),
    accept4 => full(socket::accept4),
    shutdown => full(socket::shutdown),
    getsockname => full(socket::getsockname),
    getpeername => full(socket::getpeername),
    getsockopt => partial(socket::getsockopt, "timestamps, filters, multicast groups and TCP_INFO return ENOPROTOOPT"),
    setsockopt => partial(socket::setsockopt, "as getsockopt; options that tune a wire are kept but change nothing"),
    sendto => partial(message::sendto, "MSG_OOB returns EOPNOTSUPP, and MSG_MORE does not join datagrams"),
    sendmsg => partial(message::sendmsg, "as sendto; control messages of IP are ignored"),
    sendmmsg => partial(message::sendmmsg, "as sendmsg"),
    recvfrom => partial(message::recvfrom, "there is no urgent data, and the error queue stays empty"),
    recvmsg => partial(message::recvmsg, "as recvfrom"),
    recvmmsg => partial(message::recvmmsg, "as recvfrom"),
};

flag_args! {
    strict EpollFlags;
    strict EventFdFlags;
    lenient MessageFlags;
    strict NewFileFlags;
    strict PipeFlags;
    strict SpliceFlags;
    strict TimerFdSetFlags;
}

/// The flags of a call that makes a file, which all have the values of `open`'s.
fn open_flags(flags: impl bitflags::Flags<Bits = u32>) -> OpenFlags {
    OpenFlags::from_bits_truncate(flags.bits()) - OpenFlags::ACCESS_MODE
}

fn install(task: &CurrentTask, file: Arc<File>, flags: OpenFlags) -> Result<Fd> {
    task.files().install(task, file, flags.fd_flags())
}

/// Installs two files, provided that their numbers can be stored at `fds`.
fn install_pair(
    task: &CurrentTask,
    fds: UserPtr<[Fd; 2]>,
    files: [Arc<File>; 2],
    flags: OpenFlags,
) -> Result<()> {
    let reserved = task.files().reserve(task)?;
    task.write(fds, &reserved.numbers())?;
    reserved.install(files, flags.fd_flags());
    Ok(())
}

/// A timeout in milliseconds, of which a negative number means none.
fn milliseconds(timeout: i32) -> Option<Duration> {
    timeout.try_into().ok().map(Duration::from_millis)
}

fn deadline(task: &CurrentTask, timeout: Option<Duration>) -> Option<Instant> {
    timeout.map(|timeout| task.kernel().clocks().now() + timeout)
}

fn read_signals(task: &CurrentTask, set: UserPtr<SigSet>, size: usize) -> Result<SigSet> {
    if size == size_of::<SigSet>() { task.read(set) } else { Err(Errno::EINVAL) }
}

/// The signal mask to wait under, if the guest gives one.
fn read_mask(task: &CurrentTask, set: UserPtr<SigSet>, size: usize) -> Result<Option<SigSet>> {
    (!set.is_null()).then(|| read_signals(task, set, size)).transpose()
}
