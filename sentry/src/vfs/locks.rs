//! Advisory locks: flock(2), and the record locks of fcntl(2).
//!
//! They hold between the processes of one sandbox. Those on files that are shared with the host, as
//! through `--rw` or a container's volume, are [mirrored](super::lock_mirror) there.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::Weak;
use std::time::Duration;

use ravelin_abi::fs::{Flock, MAX_OFFSET, Whence};
use ravelin_abi::{Errno, Pid, Result, Tid, raw};

use super::lease::Lease;
use super::lock_mirror::{LockFamily, Mirror, Release};
use super::{FdTable, File, Inode};
use crate::CurrentTask;
use crate::limits::{ResourceKind, Share};
use crate::snapshot::{self, Loader, Persist, Saver};
use crate::sync::{Mutex, rank};
use crate::wait::WaitQueue;

/// The most record locks on one file.
const MAX_RECORDS: usize = 1 << 14;

/// How long a chain of waiters is searched for a deadlock, as in Linux.
const MAX_DEADLOCK_DEPTH: usize = 10;

/// No event reports an unlock outside the sandbox, so a waiter retries with exponential backoff.
const FIRST_RETRY: Duration = Duration::from_micros(500);
const LAST_RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Persist)]
pub enum LockKind {
    Shared,
    Exclusive,
}

impl LockKind {
    /// `F_UNLCK` gives `None`.
    pub fn decode(number: u32) -> Result<Option<Self>> {
        match number {
            raw::F_RDLCK => Ok(Some(Self::Shared)),
            raw::F_WRLCK => Ok(Some(Self::Exclusive)),
            raw::F_UNLCK => Ok(None),
            _ => Err(Errno::EINVAL),
        }
    }

    pub fn encode(self) -> u32 {
        if self == Self::Shared { raw::F_RDLCK } else { raw::F_WRLCK }
    }
}

/// Who holds a lock. An owner gives up its locks before its address can be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockOwner {
    /// A POSIX lock belongs to a descriptor table, and ends when that closes the file even once.
    Table(usize),
    /// An OFD lock or a `flock` belongs to an open file, and ends at its last close.
    File(usize),
}

impl Persist for LockOwner {
    fn save(&self, to: &mut Saver) -> snapshot::Result<()> {
        let (Self::Table(address) | Self::File(address)) = *self;
        to.put(&matches!(self, Self::Table(_)))?;
        to.put_address(address)
    }

    fn load(from: &mut Loader) -> snapshot::Result<Self> {
        Ok(match from.take()? {
            true => Self::Table(from.take::<Weak<FdTable>>()?.as_ptr().addr()),
            false => Self::File(from.take::<Weak<File>>()?.as_ptr().addr()),
        })
    }
}

impl From<&FdTable> for LockOwner {
    fn from(table: &FdTable) -> Self {
        Self::Table(std::ptr::from_ref(table).addr())
    }
}

impl From<&File> for LockOwner {
    fn from(file: &File) -> Self {
        Self::File(std::ptr::from_ref(file).addr())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Persist)]
pub(super) struct Record {
    pub owner: LockOwner,
    pub pid: Pid,
    pub kind: LockKind,
    pub first: u64,
    pub last: u64,
}

impl Record {
    fn overlaps(&self, other: &Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }
}

/// Locks on ranges, in the order of their first bytes. One owner's never overlap.
#[derive(Default, Persist)]
pub(super) struct Records {
    pub held: Vec<Record>,
    #[persist(skip)]
    pub mirror: Option<Mirror>,
    /// `None` for `flock` locks, which the quota of open files bounds already.
    share: Option<Share>,
}

impl Records {
    fn conflict(&self, wanted: &Record) -> Option<Record> {
        self.held.iter().copied().find(|held| {
            held.owner != wanted.owner
                && held.overlaps(wanted)
                && (held.kind == LockKind::Exclusive || wanted.kind == LockKind::Exclusive)
        })
    }

    /// Fails with `EAGAIN` if another owner's lock conflicts.
    fn lock(&mut self, mut new: Record) -> Result<()> {
        if self.conflict(&new).is_some() {
            return Err(Errno::EAGAIN);
        }
        let (first, last) = (new.first, new.last);
        self.check_room(first, last).and_then(|()| self.check_quota())?;
        match &self.mirror {
            Some(mirror) if self.is_downgrade(&new) => mirror.downgrade(&new)?,
            Some(mirror) => mirror.take(&new)?,
            None => {}
        }
        self.cut(new.owner, first, last);
        self.held.retain(|held| {
            let adjoins = held.last + 1 == first || last + 1 == held.first;
            let merges = held.owner == new.owner && held.kind == new.kind && adjoins;
            if merges {
                (new.first, new.last) = (new.first.min(held.first), new.last.max(held.last));
            }
            !merges
        });
        self.insert(new);
        self.settle();
        Ok(())
    }

    /// Whether `new` is shared, and lies within an exclusive lock of the same owner.
    fn is_downgrade(&self, new: &Record) -> bool {
        let covers = |held: &Record| {
            (held.owner, held.kind) == (new.owner, LockKind::Exclusive)
                && (held.first <= new.first && new.last <= held.last)
        };
        new.kind == LockKind::Shared && self.held.iter().any(covers)
    }

    fn unlock(&mut self, owner: LockOwner, range: RangeInclusive<u64>) -> Result<()> {
        let (first, last) = range.into_inner();
        self.check_room(first, last)?;
        if self.held.iter().any(|it| it.owner == owner && it.first < first && last < it.last) {
            self.check_quota()?;
        }
        self.cut(owner, first, last);
        self.settle();
        // Processes outside are most likely to be waiting for the last lock.
        let release = if self.held.is_empty() { Release::Now } else { Release::Soon };
        self.mirror.iter().for_each(|mirror| mirror.trim(first, last, &self.held, release));
        Ok(())
    }

    fn check_room(&self, first: u64, last: u64) -> Result<()> {
        let may_grow = (first, last) != (0, MAX_OFFSET);
        if may_grow && self.held.len() >= MAX_RECORDS { Err(Errno::ENOLCK) } else { Ok(()) }
    }

    fn settle(&mut self) {
        self.share.iter_mut().for_each(|share| share.settle(self.held.len() as u64));
    }

    fn check_quota(&self) -> Result<()> {
        self.share.iter().try_for_each(|share| share.quota().check(1))
    }

    fn cut(&mut self, owner: LockOwner, first: u64, last: u64) {
        let is_hit =
            |held: &mut Record| held.owner == owner && held.first <= last && first <= held.last;
        for held in self.held.extract_if(.., is_hit).collect::<Vec<_>>() {
            if held.first < first {
                self.insert(Record { last: first - 1, ..held });
            }
            if held.last > last {
                self.insert(Record { first: last + 1, ..held });
            }
        }
    }

    fn insert(&mut self, record: Record) {
        self.held.insert(self.held.partition_point(|held| held.first <= record.first), record);
    }

    /// Returns whether `owner` held any lock.
    fn release(&mut self, owner: LockOwner) -> bool {
        let had_any = self.held.extract_if(.., |held| held.owner == owner).count() > 0;
        if let Some(mirror) = self.mirror.as_ref().filter(|_| had_any) {
            mirror.trim(0, MAX_OFFSET, &self.held, Release::Now);
        }
        self.settle();
        self.mirror.take_if(|_| self.held.is_empty());
        had_any
    }
}

/// The locks on one file.
#[derive(Default, Persist)]
pub(super) struct Locks {
    pub records: Mutex<Records>,
    /// The locks of `flock`, which cover the whole file and never conflict with `records`.
    pub whole: Mutex<Records>,
    pub leases: Mutex<Vec<Lease>>,
    pub released: WaitQueue,
}

/// The threads that wait for POSIX locks, and what for.
#[derive(Default)]
pub(super) struct Waiters(Mutex<Vec<(Tid, Arc<Inode>, Record)>, { rank::FILE_SYSTEM }>);

impl Waiters {
    /// Records a wait, unless it would close a circle of waiters.
    fn enter(&self, tid: Tid, inode: &Arc<Inode>, wanted: Record) -> Result<()> {
        let blocker = |inode: &Inode, wanted: &Record| {
            Some(inode.locks.get()?.records.lock().conflict(wanted)?.owner)
        };
        let mut waiters = self.0.lock();
        let chain = std::iter::successors(blocker(inode, &wanted), |owner| {
            let (_, inode, wanted) =
                waiters.iter().find(|(_, _, wanted)| wanted.owner == *owner)?;
            blocker(inode, wanted)
        });
        if chain.take(MAX_DEADLOCK_DEPTH).any(|owner| owner == wanted.owner) {
            return Err(Errno::EDEADLK);
        }
        if waiters.iter().all(|&(waiter, ..)| waiter != tid) {
            waiters.push((tid, inode.clone(), wanted));
        }
        Ok(())
    }

    fn leave(&self, tid: Tid) {
        self.0.lock().retain(|&(waiter, ..)| waiter != tid);
    }
}

impl Inode {
    pub(super) fn locks(self: &Arc<Self>, task: &CurrentTask) -> &Locks {
        let locks = self.locks.get_or_init(|| {
            task.kernel().vfs().locked_files.add(self.clone());
            let share = Some(task.quota(ResourceKind::Locks).share());
            let records = Mutex::new(Records { share, ..Records::default() });
            Box::new(Locks { records, ..Locks::default() })
        });
        // From now on, closing a descriptor of this file may release locks.
        self.recall_loan();
        locks
    }

    /// Whether the file has ever had a lock or a lease.
    pub(crate) fn has_been_locked(&self) -> bool {
        self.locks.get().is_some()
    }

    fn try_record(self: &Arc<Self>, task: &CurrentTask, wanted: Record) -> Result<()> {
        let for_writing = wanted.kind == LockKind::Exclusive;
        self.mirrored(&self.locks(task).records, LockFamily::Records, for_writing)?.lock(wanted)
    }

    fn wait_for_lock(
        self: &Arc<Self>,
        task: &CurrentTask,
        mut attempt: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let (released, clocks) = (&self.locks(task).released, task.kernel().clocks());
        let mut interval = FIRST_RETRY;
        loop {
            let retry = self.ops().shares_locks().then(|| clocks.now() + interval);
            match task.block_on(retry, |it| it.watch(released), &mut attempt) {
                Err(Errno::ETIMEDOUT) if task.signal_is_due() => return Err(Errno::ERESTARTSYS),
                Err(Errno::ETIMEDOUT) => interval = (interval * 2).min(LAST_RETRY),
                done => return done,
            }
        }
    }

    pub fn release_locks(&self, owner: LockOwner) {
        let Some(locks) = self.locks.get() else { return };
        let had_records = locks.records.lock().release(owner);
        let leases: Vec<_> = locks.leases.lock().extract_if(.., |it| it.owner == owner).collect();
        if locks.whole.lock().release(owner) || had_records || !leases.is_empty() {
            locks.released.notify_all();
        }
    }
}

impl File {
    /// Takes a lock on the whole file, or gives it up.
    pub fn flock(&self, task: &CurrentTask, kind: Option<LockKind>, wait: bool) -> Result<()> {
        let (locks, owner) = (self.prepare_to_lock(task), self.into());
        let mut whole = locks.whole.lock();
        if whole.held.iter().any(|held| held.owner == owner && Some(held.kind) == kind) {
            return Ok(());
        }
        // Converting a lock is not atomic: the old one goes first.
        let had_one = whole.release(owner);
        drop(whole);
        if had_one {
            locks.released.notify_all();
        }
        let Some(kind) = kind else { return Ok(()) };
        let wanted = Record { owner, pid: task.process().pid(), kind, first: 0, last: MAX_OFFSET };
        // NFS grants an exclusive lock only on a file that is open for writing.
        let for_writing = kind == LockKind::Exclusive && self.flags().can_write();
        let inode = self.inode();
        let attempt = || inode.mirrored(&locks.whole, LockFamily::Whole, for_writing)?.lock(wanted);
        if wait { inode.wait_for_lock(task, attempt) } else { attempt() }
    }

    /// Describes a lock that conflicts with `request`, as `F_GETLK` does.
    pub fn test_record_lock(
        &self,
        task: &CurrentTask,
        owner: LockOwner,
        request: Flock,
    ) -> Result<Flock> {
        if matches!(owner, LockOwner::Table(_)) {
            LockKind::decode(request.kind.into())?.ok_or(Errno::EINVAL)?;
        }
        let range = self.record(task, owner, &request)?;
        let records = &self.inode().locks(task).records;
        let records = self.inode().mirrored(records, LockFamily::Records, false)?;
        let held = match LockKind::decode(request.kind.into())? {
            Some(kind) => {
                let wanted = Record { kind, ..range };
                records.conflict(&wanted).or_else(|| records.mirror.as_ref()?.conflict(&wanted))
            }
            // `F_OFD_GETLK` with `F_UNLCK` asks for the open file's own locks.
            None => {
                records.held.iter().copied().find(|it| it.owner == owner && it.overlaps(&range))
            }
        };
        drop(records);
        task.note_deferred_unlocks(self.inode());
        let Some(held) = held else {
            return Ok(Flock { kind: raw::F_UNLCK as u16, ..request });
        };
        Ok(Flock {
            kind: held.kind.encode() as u16,
            whence: raw::SEEK_SET as u16,
            start: held.first as i64,
            len: if held.last == MAX_OFFSET { 0 } else { (held.last - held.first + 1) as i64 },
            pid: task.view().show(held.pid),
            ..request
        })
    }

    /// Takes, converts or gives up a record lock.
    pub fn set_record_lock(
        &self,
        task: &CurrentTask,
        owner: LockOwner,
        request: Flock,
        wait: bool,
    ) -> Result<()> {
        let (inode, locks) = (self.inode(), self.prepare_to_lock(task));
        let range = self.record(task, owner, &request)?;
        let result = match LockKind::decode(request.kind.into())? {
            None => locks.records.lock().unlock(owner, range.first..=range.last),
            Some(LockKind::Shared) if !self.flags().can_read() => Err(Errno::EBADF),
            Some(LockKind::Exclusive) if !self.flags().can_write() => Err(Errno::EBADF),
            Some(kind) if wait => wait_for_record(task, inode, Record { kind, ..range }),
            Some(kind) => inode.try_record(task, Record { kind, ..range }),
        };
        task.note_deferred_unlocks(self.inode());
        // Taking a shared lock may give up an exclusive one.
        result.inspect(|()| locks.released.notify_all())
    }

    /// A shared lock on the range of `request`.
    fn record(&self, task: &CurrentTask, owner: LockOwner, request: &Flock) -> Result<Record> {
        let base = match Whence::from_raw(request.whence.into()) {
            Some(Whence::Start) => 0,
            Some(Whence::Current) => self.position(),
            Some(Whence::End) => self.size(task)?,
            _ => return Err(Errno::EINVAL),
        };
        let (first, last) = byte_range(base, request.start, request.len)?;
        let pid = match owner {
            LockOwner::Table(_) => task.process().pid(),
            LockOwner::File(_) if request.pid.0 == 0 => Tid(-1),
            LockOwner::File(_) => return Err(Errno::EINVAL),
        };
        Ok(Record { owner, pid, kind: LockKind::Shared, first, last })
    }
}

fn wait_for_record(task: &CurrentTask, inode: &Arc<Inode>, wanted: Record) -> Result<()> {
    let waiters = &task.kernel().vfs().lock_waiters;
    let result = inode.wait_for_lock(task, || {
        let result = inode.try_record(task, wanted);
        // An OFD lock belongs to no single thread, so a wait for one proves no deadlock.
        if result == Err(Errno::EAGAIN) && matches!(wanted.owner, LockOwner::Table(_)) {
            waiters.enter(task.tid(), inode, wanted)?;
        }
        result
    });
    waiters.leave(task.tid());
    result
}

/// The first and last of `len` bytes at `base + start`. A length of 0 extends to the end of the
/// file, and a negative length extends backwards.
fn byte_range(base: u64, start: i64, len: i64) -> Result<(u64, u64)> {
    let start = (base as i64).checked_add(start).ok_or(Errno::EOVERFLOW)?;
    let (first, last) = match len {
        _ if start < 0 => return Err(Errno::EINVAL),
        0 => (start, i64::MAX),
        1.. => (start, start.checked_add(len - 1).ok_or(Errno::EOVERFLOW)?),
        ..0 => (start + len, start - 1),
    };
    if first < 0 { Err(Errno::EINVAL) } else { Ok((first as u64, last as u64)) }
}

#[cfg(test)]
mod tests {
    use super::LockKind::{Exclusive, Shared};
    use super::*;

    fn record(owner: usize, kind: LockKind, first: u64, last: u64) -> Record {
        Record { owner: LockOwner::Table(owner), pid: Tid(1), kind, first, last }
    }

    #[test]
    fn a_lock_of_another_kind_splits_the_owners_range() {
        let mut records = Records::default();
        records.lock(record(1, Shared, 0, 99)).unwrap();
        records.lock(record(1, Exclusive, 10, 19)).unwrap();
        let parts =
            [record(1, Shared, 0, 9), record(1, Exclusive, 10, 19), record(1, Shared, 20, 99)];
        assert_eq!(records.held, parts);
    }

    #[test]
    fn filling_a_gap_merges_both_neighbours() {
        let mut records = Records::default();
        for (first, last) in [(0, 9), (20, MAX_OFFSET), (10, 19)] {
            records.lock(record(1, Shared, first, last)).unwrap();
        }
        assert_eq!(records.held, [record(1, Shared, 0, MAX_OFFSET)]);
    }

    #[test]
    fn only_an_overlap_with_an_exclusive_lock_conflicts() {
        let mut records = Records::default();
        records.lock(record(1, Shared, 0, 9)).unwrap();
        assert_eq!(records.lock(record(2, Exclusive, 9, 10)), Err(Errno::EAGAIN));
        assert_eq!(records.lock(record(2, Shared, 9, 10)), Ok(()));
        assert_eq!(records.lock(record(2, Exclusive, 10, 11)), Ok(()));
    }

    #[test]
    fn ranges_at_the_limits_do_not_overflow() {
        assert_eq!(byte_range(10, 0, -10), Ok((0, 9)));
        assert_eq!(byte_range(10, 0, i64::MIN), Err(Errno::EINVAL));
        assert_eq!(byte_range(1, i64::MAX, 0), Err(Errno::EOVERFLOW));
        assert_eq!(byte_range(0, i64::MAX, 2), Err(Errno::EOVERFLOW));
    }
}
