//! Keeps the caches true while the host changes its files.
//!
//! A watched directory's cache holds until its watch reports a change, and each syscall applies
//! the reports first. Any other directory's cache holds for one *epoch*, which the next syscall
//! ends. Either way a syscall sees every edit that was made before it began.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use ravelin_abi::{Errno, Result};
use ravelin_gofer::{Change, Client, Entered, Prefetch, Stat, Watch};
use ravelin_platform::HostFile;

use super::read_ahead::ReadAhead;
use super::relay::Relays;
use super::{Directory, Volume};
use crate::fs::tmpfs::SpareFiles;
use crate::sync::{Mutex, rank};

/// A watch costs a request of its own, which the shortest commands would not earn back.
const REQUESTS_BEFORE_WATCHING: usize = 96;

/// How many descriptors stay open in case their files are opened again.
const CACHED_DESCRIPTORS: usize = 512;

/// What all host file systems of one gofer share.
pub struct Host {
    gofer: Client,
    epoch: AtomicU64,
    /// Set while the sandbox boots, which is all one epoch.
    is_epoch_held: AtomicBool,
    unwatched_requests: AtomicUsize,
    watched: Mutex<HashMap<Watch, Vec<Weak<Directory>>>>,
    applying: Mutex<(), { rank::HOST_CHANGES }>,
    /// Goes up before changes are taken and after they have been applied, so it is odd in between.
    applications: AtomicU64,
    /// Oldest first.
    descriptors: Mutex<VecDeque<Arc<HostFile>>>,
    pub(super) read_ahead: Mutex<ReadAhead>,
    pub(super) relays: Relays,
    pub(in crate::fs) spare_files: SpareFiles,
}

/// A point in time, taken before a request that starts a watch.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    epoch: u64,
    applications: u64,
}

impl Host {
    pub fn new(gofer: Client) -> Self {
        Self {
            gofer,
            epoch: AtomicU64::new(1),
            is_epoch_held: AtomicBool::new(false),
            unwatched_requests: AtomicUsize::new(0),
            watched: Default::default(),
            applying: Default::default(),
            applications: AtomicU64::new(0),
            descriptors: Default::default(),
            read_ahead: Default::default(),
            relays: Default::default(),
            spare_files: Default::default(),
        }
    }

    pub fn gofer(&self) -> &Client {
        &self.gofer
    }

    pub(super) fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Acquire)
    }

    /// Ends the epoch, and applies the changes that the watches have reported.
    pub fn refresh(&self) {
        if !self.is_epoch_held.load(Ordering::Relaxed) {
            self.epoch.fetch_add(1, Ordering::AcqRel);
        }
        self.take_changes();
    }

    pub(super) fn hold_epoch(&self, is_held: bool) {
        self.is_epoch_held.store(is_held, Ordering::Relaxed);
    }

    /// A number that stays the same only while no watch has anything to report.
    pub fn count_changes(&self) -> u64 {
        self.take_changes();
        self.applications.load(Ordering::SeqCst)
    }

    pub(super) fn take_changes(&self) {
        // Check the queue first: changes that have left it may still be on their way to the caches.
        let pending = self.gofer.pending();
        if pending.is_any() || self.applications.load(Ordering::SeqCst) % 2 == 1 {
            let _applying = self.applying.lock();
            self.applications.fetch_add(1, Ordering::SeqCst);
            self.gofer.changes(pending).into_iter().for_each(|change| self.apply(change));
            self.applications.fetch_add(1, Ordering::SeqCst);
        }
    }

    fn apply(&self, change: Change) {
        let mut watched = self.watched.lock();
        let affected: Vec<_> = match &change {
            Change::Event { watch, .. } => Vec::from_iter(watched.get_key_value(watch).map(cloned)),
            Change::Ended(watch) => Vec::from_iter(watched.remove_entry(watch)),
            Change::Overflow => watched.iter().filter(|it| it.0.has_events()).map(cloned).collect(),
            Change::SignalsLost => watched.extract_if(|watch, _| !watch.has_events()).collect(),
        };
        drop(watched);
        for (watch, directories) in affected {
            for directory in directories.iter().filter_map(Weak::upgrade) {
                directory.apply(watch, &change);
                directory.relay.pass_on(&change);
            }
        }
    }

    /// Counts requests that a watch might save, and returns whether watching is worth its cost yet.
    pub(super) fn should_watch(&self, requests: usize) -> bool {
        let count = &self.unwatched_requests;
        count.load(Ordering::Relaxed) > REQUESTS_BEFORE_WATCHING
            || count.fetch_add(requests, Ordering::Relaxed) + requests > REQUESTS_BEFORE_WATCHING
    }

    /// Starts a host watch on `directory`, and gives its status unless a later change may have been
    /// missed. Returns `None` if the watch may have ended already.
    pub(super) fn watch(
        &self,
        directory: &Arc<Directory>,
        needs_events: bool,
    ) -> Result<Option<(Watch, Option<Stat>)>> {
        let before = self.now();
        let (watch, stat) = self.gofer.watch(directory.handle(), needs_events)?;
        self.register(watch, directory);
        Ok(match self.has_applied_since(before) {
            false => Some((watch, Some(stat))),
            true => watch.has_events().then_some((watch, None)),
        })
    }

    pub(super) fn now(&self) -> Moment {
        Moment { epoch: self.epoch(), applications: self.applications.load(Ordering::SeqCst) }
    }

    /// Changes that were taken before a directory was registered have not reached it.
    fn has_applied_since(&self, Moment { applications, .. }: Moment) -> bool {
        applications % 2 == 1 || self.applications.load(Ordering::SeqCst) != applications
    }

    /// The directory `name` in `parent`, which is known from a listing. One request fetches all that
    /// the guest is likely to ask of it.
    pub(super) fn enter(
        &self,
        volume: &Volume,
        parent: &Directory,
        name: &[u8],
    ) -> Result<(Stat, Arc<Directory>)> {
        let (before, prefetch) = (self.now(), self.read_ahead.lock().enter_directory());
        let mut entered = match self.gofer.enter(parent.handle(), name, prefetch) {
            Err(Errno::ENFILE) => self.gofer.enter(parent.handle(), name, Prefetch::Nothing),
            entered => entered,
        }?;
        self.read_ahead.lock().add(std::mem::take(&mut entered.opened));
        Ok((entered.stat, self.directory_of(volume, entered, before)))
    }

    /// The cache for a directory that was entered by a request made after `before`.
    pub(super) fn directory_of(
        &self,
        volume: &Volume,
        Entered { handle, stat, watch, entries, .. }: Entered,
        before: Moment,
    ) -> Arc<Directory> {
        let directory = Directory::new(handle, stat, before.epoch);
        if let Some(watch) = watch {
            directory.begin_watched(watch, volume, before.epoch, entries);
            self.register(watch, &directory);
            if self.has_applied_since(before) {
                let missed =
                    if watch.has_events() { Change::Overflow } else { Change::SignalsLost };
                directory.apply(watch, &missed);
            }
        }
        directory
    }

    fn register(&self, watch: Watch, directory: &Arc<Directory>) {
        let mut watched = self.watched.lock();
        let directories = watched.entry(watch).or_default();
        directories
            .retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(directory));
        directories.push(Arc::downgrade(directory));
    }

    /// Keeps a descriptor open for a while after its last use.
    pub(in crate::fs) fn keep(&self, file: Arc<HostFile>) {
        let mut descriptors = self.descriptors.lock();
        descriptors.push_back(file);
        let _closed_unlocked =
            (descriptors.len() > CACHED_DESCRIPTORS).then(|| descriptors.pop_front());
        drop(descriptors);
    }

    /// Closes every descriptor that is open only in case it is needed.
    pub(crate) fn release_all(&self) {
        self.release(|_| true);
        *self.read_ahead.lock() = ReadAhead::default();
    }

    /// Stops keeping the descriptors that `is_unwanted` picks.
    pub(super) fn release(&self, is_unwanted: impl Fn(&Arc<HostFile>) -> bool) {
        self.descriptors.lock().retain(|file| !is_unwanted(file));
    }
}

fn cloned<K: Copy, V: Clone>((key, value): (&K, &V)) -> (K, V) {
    (*key, value.clone())
}
