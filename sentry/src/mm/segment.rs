//! System V shared memory segments: shmget(2) and shmctl(2).
//!
//! A segment is a host `memfd` of a sealed size. The table keeps it until it is removed, and from
//! then on only its mappings do. Attachments are not counted as they come and go, but looked up in
//! the address spaces, so `fork`, `execve`, `munmap` and exit need know nothing of them.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use ravelin_abi::fs::Seals;
use ravelin_abi::ipc::*;
use ravelin_abi::process::{Caps, Resource};
use ravelin_abi::{Errno, PAGE_SIZE, Result};
use ravelin_platform::HostFile;
use zerocopy::FromZeros;

use super::Object;
use crate::fs::host_io;
use crate::sync::Mutex;
use crate::task::Credentials;
use crate::time::Clock;
use crate::{CurrentTask, Kernel};

/// An id is a place in the table, plus this times the number of segments made before it.
const ID_STEP: i32 = 1 << 15;
const PERMISSIONS: u32 = 0o777;
const READ: u32 = 0o4;

pub struct Segment {
    pub id: i32,
    pub(super) read_write: Arc<HostFile>,
    /// For the stubs of those who attach it read-only.
    pub(super) read_only: Arc<HostFile>,
    /// All but the number of attachments.
    pub(super) status: Mutex<SegmentStatus>,
}

#[derive(Default)]
pub struct Segments(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_place: BTreeMap<i32, Weak<Segment>>,
    /// Those that have not been removed, with their keys, by id.
    kept: HashMap<i32, (i32, Arc<Segment>)>,
    next_sequence: u16,
}

impl Table {
    fn with_key(&self, key: i32) -> Option<Arc<Segment>> {
        let mut keyed = self.kept.values().filter(|_| key != IPC_PRIVATE);
        keyed.find(|(own, _)| *own == key).map(|(_, segment)| segment.clone())
    }

    fn add(&mut self, mut status: SegmentStatus, files: [HostFile; 2]) -> Result<i32> {
        self.by_place.retain(|_, segment| segment.strong_count() > 0);
        let mut places = 0..Segments::LIMITS.max_count as i32;
        let place = places.find(|it| !self.by_place.contains_key(it)).ok_or(Errno::ENOSPC)?;
        status.ownership.sequence = self.next_sequence;
        let id = i32::from(self.next_sequence) * ID_STEP + place;
        self.next_sequence = self.next_sequence.wrapping_add(1);
        let [read_write, read_only] = files.map(Arc::new);
        let segment = Arc::new(Segment { id, read_write, read_only, status: Mutex::new(status) });
        self.by_place.insert(place, Arc::downgrade(&segment));
        self.kept.insert(id, (status.ownership.key, segment));
        Ok(id)
    }
}

impl Segments {
    /// Linux's defaults.
    pub const LIMITS: SegmentLimits = SegmentLimits {
        max_size: u64::MAX - (1 << 24),
        min_size: 1,
        max_count: 4096,
        max_per_process: 4096,
        max_pages: u64::MAX - (1 << 24),
        unused: [0; 4],
    };

    /// `shmget`.
    pub fn get(&self, task: &CurrentTask, key: i32, size: u64, flags: u32) -> Result<i32> {
        let found = self.0.lock().with_key(key);
        if let Some(segment) = found {
            return segment.reopen(task, size, flags);
        }
        if key != IPC_PRIVATE && flags & IPC_CREAT == 0 {
            return Err(Errno::ENOENT);
        }
        let (files, who) = (allocate(task.kernel(), size, flags)?, task.credentials());
        let (uid, gid, mode) = (who.uid.effective, who.gid.effective, flags & PERMISSIONS);
        let mut status = SegmentStatus::new_zeroed();
        status.ownership = Ownership {
            key,
            uid,
            gid,
            creator_uid: uid,
            creator_gid: gid,
            mode,
            ..status.ownership
        };
        (status.size, status.changed, status.creator) = (size, now(task), task.process().pid());

        let mut table = self.0.lock();
        // Another task may have taken the key while the gofer made the files.
        let Some(segment) = table.with_key(key) else { return table.add(status, files) };
        drop(table);
        segment.reopen(task, size, flags)
    }

    pub fn find(&self, kernel: &Kernel, id: i32) -> Result<Arc<Segment>> {
        self.at(kernel, id).ok().filter(|segment| segment.id == id).ok_or(Errno::EINVAL)
    }

    /// The segment at a place in the table, as `SHM_STAT` names it.
    pub fn at(&self, kernel: &Kernel, place: i32) -> Result<Arc<Segment>> {
        let found = self.0.lock().by_place.get(&(place % ID_STEP)).and_then(Weak::upgrade);
        let is_kept = |it: &Segment| it.status.lock().ownership.mode & SHM_DEST == 0;
        found.filter(|it| is_kept(it) || it.status(kernel).attachments > 0).ok_or(Errno::EINVAL)
    }

    /// Every segment with its status, in the order of the table.
    pub fn all(&self, kernel: &Kernel) -> Vec<(Arc<Segment>, SegmentStatus)> {
        let all: Vec<_> = self.0.lock().by_place.values().filter_map(Weak::upgrade).collect();
        let counts = count_attachments(kernel);
        let all = all.into_iter().map(|segment| (segment.clone(), segment.status_among(&counts)));
        all.filter(|(_, it)| it.ownership.mode & SHM_DEST == 0 || it.attachments > 0).collect()
    }

    /// What the segments take, and the last place in the table that is in use.
    pub fn usage(&self, kernel: &Kernel) -> (SegmentUsage, i32) {
        let (mut usage, mut last) = (SegmentUsage::default(), 0);
        for (segment, status) in self.all(kernel) {
            usage.count += 1;
            usage.pages += status.size.div_ceil(PAGE_SIZE);
            usage.resident_pages += segment.resident() / PAGE_SIZE;
            last = segment.id % ID_STEP;
        }
        (usage, last)
    }

    /// Frees the key now, and the memory after the last detach.
    pub fn remove(&self, task: &CurrentTask, segment: &Segment) -> Result<()> {
        segment.as_owner(&task.credentials(), Caps::SYS_ADMIN, |status| {
            status.ownership.key = IPC_PRIVATE;
            status.ownership.mode |= SHM_DEST;
            Ok(())
        })?;
        self.0.lock().kept.remove(&segment.id);
        Ok(())
    }
}

impl Segment {
    /// Tells this memory from all other.
    pub fn memory_id(&self) -> u64 {
        self.read_write.id()
    }

    pub fn key(&self) -> i32 {
        self.status.lock().ownership.key
    }

    /// How many of its bytes are in RAM.
    pub fn resident(&self) -> u64 {
        host_io::stat(&self.read_write).map_or(0, |stat| stat.blocks * 512)
    }

    pub fn status(&self, kernel: &Kernel) -> SegmentStatus {
        self.status_among(&count_attachments(kernel))
    }

    fn status_among(&self, counts: &HashMap<i32, u64>) -> SegmentStatus {
        SegmentStatus {
            attachments: counts.get(&self.id).map_or(0, |it| *it),
            ..*self.status.lock()
        }
    }

    pub fn check_readable(&self, task: &CurrentTask) -> Result<()> {
        self.check_access(task, READ)
    }

    /// `wanted` has the read, write and execute bits of a mode's last digit.
    pub(super) fn check_access(&self, task: &CurrentTask, wanted: u32) -> Result<()> {
        let (who, owner) = (task.credentials(), self.status.lock().ownership);
        let granted = match () {
            _ if is_owner(&who, &owner) => owner.mode >> 6,
            _ if who.in_group(owner.gid) || who.in_group(owner.creator_gid) => owner.mode >> 3,
            _ => owner.mode,
        };
        let is_allowed = wanted & !granted & 0o7 == 0 || who.has(Caps::IPC_OWNER);
        if is_allowed { Ok(()) } else { Err(Errno::EACCES) }
    }

    /// `IPC_SET`.
    pub fn set_ownership(&self, task: &CurrentTask, new: Ownership) -> Result<()> {
        let now = now(task);
        self.as_owner(&task.credentials(), Caps::SYS_ADMIN, |status| {
            if new.uid.0 == u32::MAX || new.gid.0 == u32::MAX {
                return Err(Errno::EINVAL);
            }
            let mode = status.ownership.mode & !PERMISSIONS | new.mode & PERMISSIONS;
            status.ownership = Ownership { uid: new.uid, gid: new.gid, mode, ..status.ownership };
            status.changed = now;
            Ok(())
        })
    }

    /// Locks or unlocks it, as far as the guest can tell. The host may still swap it out.
    pub fn set_locked(&self, task: &CurrentTask, locked: bool) -> Result<()> {
        let (who, limit) = (task.credentials(), task.process().limit(Resource::LockedMemory).soft);
        self.as_owner(&who, Caps::IPC_LOCK, |status| {
            if locked && !who.has(Caps::IPC_LOCK) && status.size > limit {
                return Err(if limit == 0 { Errno::EPERM } else { Errno::ENOMEM });
            }
            let mode = &mut status.ownership.mode;
            *mode = if locked { *mode | SHM_LOCKED } else { *mode & !SHM_LOCKED };
            Ok(())
        })
    }

    fn as_owner(
        &self,
        who: &Credentials,
        overriding: Caps,
        change: impl FnOnce(&mut SegmentStatus) -> Result<()>,
    ) -> Result<()> {
        let mut status = self.status.lock();
        if !is_owner(who, &status.ownership) {
            who.require(overriding)?;
        }
        change(&mut status)
    }

    /// `shmget` of a key that this has.
    fn reopen(&self, task: &CurrentTask, size: u64, flags: u32) -> Result<i32> {
        if flags & IPC_CREAT != 0 && flags & IPC_EXCL != 0 {
            return Err(Errno::EEXIST);
        }
        if size > self.status.lock().size {
            return Err(Errno::EINVAL);
        }
        self.check_access(task, flags >> 6 | flags >> 3 | flags).map(|()| self.id)
    }
}

fn is_owner(who: &Credentials, owner: &Ownership) -> bool {
    [owner.uid, owner.creator_uid].contains(&who.uid.effective)
}

pub(super) fn now(task: &CurrentTask) -> i64 {
    task.kernel().clocks().read(Clock::Realtime).as_secs() as i64
}

/// A zeroed host file, opened for writing and for reading only.
fn allocate(kernel: &Kernel, size: u64, flags: u32) -> Result<[HostFile; 2]> {
    if !(1..=i64::MAX as u64 - PAGE_SIZE).contains(&size) {
        return Err(Errno::EINVAL);
    }
    // As on a machine that has set no huge pages aside, and that refuses plain overcommitment.
    if flags & SHM_HUGETLB != 0 || (size > kernel.machine().memory && flags & SHM_NORESERVE == 0) {
        return Err(Errno::ENOMEM);
    }
    let scratch = kernel.vfs().gofer().memory(b"segment").map_err(|_| Errno::ENFILE)?;
    let files = [scratch.read_write, scratch.read_only].map(HostFile::new);
    host_io::truncate(&files[0], size.next_multiple_of(PAGE_SIZE))?;
    host_io::add_seals(&files[0], Seals::GROW | Seals::SHRINK)?;
    Ok(files)
}

/// How many mappings each segment has, by id.
fn count_attachments(kernel: &Kernel) -> HashMap<i32, u64> {
    let mut spaces: Vec<_> = kernel.tasks().threads().iter().filter_map(|it| it.memory()).collect();
    spaces.sort_by_key(Arc::as_ptr);
    spaces.dedup_by_key(|memory| Arc::as_ptr(memory));
    let mut counts = HashMap::default();
    for memory in spaces {
        for (_, mapping) in memory.map.read().all() {
            if let Object::Segment(segment) = &mapping.object {
                *counts.entry(segment.id).or_default() += 1;
            }
        }
    }
    counts
}
