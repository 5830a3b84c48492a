//! Tells which of a few descriptors are readable right now. The Sentry asks at nearly every syscall
//! that takes a path, and the answer is nearly always none.
//!
//! `epoll` gives that answer from one flag, where `poll` asks each file. But an `epoll_wait` that
//! does not wait can miss an event while another thread is in the same call. So one thread at a time
//! uses `epoll`, and the others use `poll`.

use std::array;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Mutex;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Result;

const NO_WAIT: Option<&Timespec> = Some(&Timespec { tv_sec: 0, tv_nsec: 0 });

/// Nothing waits for the lock, so it needs no rank.
#[derive(Default)]
pub struct Poller<const N: usize>(Mutex<Option<Epoll<N>>>);

struct Epoll<const N: usize> {
    fd: OwnedFd,
    is_added: [bool; N],
}

impl<const N: usize> Poller<N> {
    /// A file that has once been passed must be passed at the same index ever after.
    pub fn readable(&self, files: [Option<BorrowedFd>; N]) -> [bool; N] {
        if files.iter().all(Option::is_none) {
            return [false; N];
        }
        let quickly = self.0.try_lock().ok().and_then(|mut it| by_epoll(&mut it, files).ok());
        quickly.unwrap_or_else(|| files.map(|file| file.is_some_and(by_poll)))
    }
}

fn by_epoll<const N: usize>(
    epoll: &mut Option<Epoll<N>>,
    files: [Option<BorrowedFd>; N],
) -> Result<[bool; N]> {
    let Epoll { fd, is_added } = match epoll {
        Some(epoll) => epoll,
        None => {
            epoll.insert(Epoll { fd: epoll::create(CreateFlags::CLOEXEC)?, is_added: [false; N] })
        }
    };
    for (index, file) in files.into_iter().enumerate() {
        if let Some(file) = file.filter(|_| !is_added[index]) {
            epoll::add(&*fd, file, EventData::new_u64(index as u64), EventFlags::IN)?;
            is_added[index] = true;
        }
    }
    let mut events = [MaybeUninit::uninit(); N];
    let (events, _) = epoll::wait(&*fd, &mut events, NO_WAIT)?;
    Ok(array::from_fn(|index| events.iter().any(|it| { it.data }.u64() == index as u64)))
}

/// A failure counts as readable, since the caller then finds out by reading.
fn by_poll(file: BorrowedFd) -> bool {
    poll(&mut [PollFd::from_borrowed_fd(file, PollFlags::IN)], NO_WAIT) != Ok(0)
}

#[test]
fn the_answer_is_the_same_while_another_thread_is_asking() {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;

    let (poller, (idle, _open)) = (Poller::default(), std::io::pipe().unwrap());
    let (reader, mut writer) = std::io::pipe().unwrap();
    let expect = |files, readable| {
        assert_eq!(poller.readable(files), readable);
        let _other_thread = poller.0.lock();
        assert_eq!(poller.readable(files), readable);
    };
    writer.write_all(b"x").unwrap();
    expect([Some(idle.as_fd()), None], [false, false]);
    let both = [Some(idle.as_fd()), Some(reader.as_fd())];
    expect(both, [false, true]);
    (&reader).read_exact(&mut [0]).unwrap();
    expect(both, [false, false]);
}
