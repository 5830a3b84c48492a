//! Locks, and the order in which they are taken.
//!
//! Every lock has a [`rank`]. A thread may take a lock only if it ranks higher than all that the
//! thread holds, which debug builds check. Locks of one rank nest only through the `_nested`
//! methods, whose callers say what keeps them from deadlocking.
//!
//! Copying guest memory may wait for the guest's stub, so it is done with no lock held that
//! another address space needs.

use std::ops::{Deref, DerefMut};
use std::sync::{self, PoisonError};

/// The lock order: outermost first.
pub mod rank {
    macro_rules! in_order {
        ($($(#[$doc:meta])* $name:ident,)*) => {
            #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
            enum Order { $($name,)* }
            $($(#[$doc])* pub const $name: u8 = Order::$name as u8;)*
        };
    }

    in_order! {
        /// Held across a change to the word of a futex that is a lock.
        FUTEX_GATE,
        /// The position of an open file.
        FILE_POSITION,
        /// Held across a change to an address space.
        MEMORY_CHANGE,
        /// An epoll instance's interest list, held while its files are polled.
        EPOLL,
        /// Held across a change to the trees of mounts.
        MOUNTS,
        /// Serialises renames between directories.
        RENAME,
        /// Held across a change to the names in a directory.
        DIRECTORY,
        /// Held while the host's changes are applied to the caches.
        HOST_CHANGES,
        /// A tmpfs or overlay inode, with its contents.
        TMPFS_INODE,
        /// The last listing of a host directory that cannot be watched.
        HOST_SURVEY,
        /// Held while the inode of a host directory is looked for and, if need be, made.
        HOST_DISCOVERY,
        HOST_INODE,
        /// What is cached of a host directory. Held across requests to the gofer.
        HOST_DIRECTORY,
        /// The contents of a file.
        FILE_DATA,
        /// State shared by a whole file system, such as its caches.
        FILE_SYSTEM,
        DENTRY,
        /// A table of System V objects.
        IPC_TABLE,
        /// The contents of a message queue or of a set of semaphores.
        IPC_OBJECT,
        /// Tables that name sockets or terminals.
        NAMES,
        /// A socket's connection state.
        SOCKET,
        TERMINAL,
        /// The buffer of a pipe or socket, or a counter that can be waited on.
        BUFFER,
        /// The setting of an interval timer.
        TIMER,
        /// Who is whose parent, in which group and session.
        TASKS,
        /// Pending signals and job-control state of one process.
        SIGNALS,
        FUTEX,
        MEMORY_MAP,
        FD_TABLE,
        /// Held while waiters are woken. Nests as deep as epoll instances do.
        WAIT_QUEUE,
        /// Nothing but the next is taken while one of these is held.
        LEAF,
        /// A pid namespace's numbers, which are looked up wherever an id is shown.
        PID_NUMBERS,
    }
}

/// A mutex of a given [`rank`].
#[derive(Debug, Default)]
pub struct Mutex<T, const RANK: u8 = { rank::LEAF }>(sync::Mutex<T>);

/// A reader-writer lock of a given [`rank`].
#[derive(Debug, Default)]
pub struct RwLock<T, const RANK: u8 = { rank::LEAF }>(sync::RwLock<T>);

pub type MutexGuard<'a, T> = Guard<sync::MutexGuard<'a, T>>;
pub type ReadGuard<'a, T> = Guard<sync::RwLockReadGuard<'a, T>>;
pub type WriteGuard<'a, T> = Guard<sync::RwLockWriteGuard<'a, T>>;

impl<T, const RANK: u8> Mutex<T, RANK> {
    pub const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        Guard::new(Held::new(RANK, false), self.0.lock())
    }

    /// Locks while others of the same rank may be held.
    #[track_caller]
    pub fn lock_nested(&self) -> MutexGuard<'_, T> {
        Guard::new(Held::new(RANK, true), self.0.lock())
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T, const RANK: u8> RwLock<T, RANK> {
    pub const fn new(value: T) -> Self {
        Self(sync::RwLock::new(value))
    }

    #[track_caller]
    pub fn read(&self) -> ReadGuard<'_, T> {
        Guard::new(Held::new(RANK, false), self.0.read())
    }

    #[track_caller]
    pub fn write(&self) -> WriteGuard<'_, T> {
        Guard::new(Held::new(RANK, false), self.0.write())
    }

    /// Locks for writing while others of the same rank may be held.
    #[track_caller]
    pub fn write_nested(&self) -> WriteGuard<'_, T> {
        Guard::new(Held::new(RANK, true), self.0.write())
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Access to what a lock protects.
pub struct Guard<G> {
    inner: G,
    _held: Held,
}

impl<G> Guard<G> {
    fn new(held: Held, locked: sync::LockResult<G>) -> Self {
        // A panic aborts the Sentry, so nothing ever sees a poisoned lock.
        Self { inner: locked.unwrap_or_else(PoisonError::into_inner), _held: held }
    }
}

impl<G: Deref> Deref for Guard<G> {
    type Target = G::Target;

    fn deref(&self) -> &G::Target {
        &self.inner
    }
}

impl<G: DerefMut> DerefMut for Guard<G> {
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.inner
    }
}

#[cfg(debug_assertions)]
use checked::Held;

#[cfg(debug_assertions)]
mod checked {
    use std::cell::RefCell;

    thread_local! {
        static RANKS: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    }

    /// One entry in this thread's list of held ranks.
    pub struct Held(u8);

    impl Held {
        #[track_caller]
        pub fn new(rank: u8, may_nest: bool) -> Self {
            if let Some(top) = RANKS.with_borrow(|ranks| ranks.iter().copied().max()) {
                let in_order = rank > top || (may_nest && rank == top);
                assert!(in_order, "lock of rank {rank} taken while holding rank {top}");
            }
            RANKS.with_borrow_mut(|ranks| ranks.push(rank));
            Self(rank)
        }
    }

    impl Drop for Held {
        fn drop(&mut self) {
            RANKS.with_borrow_mut(|ranks| {
                if let Some(index) = ranks.iter().rposition(|&rank| rank == self.0) {
                    ranks.swap_remove(index);
                }
            });
        }
    }
}

#[cfg(not(debug_assertions))]
struct Held;

#[cfg(not(debug_assertions))]
impl Held {
    fn new(_rank: u8, _may_nest: bool) -> Self {
        Self
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "taken while holding")]
    fn taking_locks_out_of_order_is_caught() {
        let (outer, inner) = (Mutex::<(), { rank::TASKS }>::new(()), Mutex::<()>::new(()));
        let _inner = inner.lock();
        let _outer = outer.lock();
    }
}
