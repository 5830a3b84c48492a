//! Watches on host directories. The Sentry reads their events itself.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::{Errno, Result};

use super::legacy::Legacy;
use super::{Server, path_of};
use crate::protocol::Id;

/// A user's watches are limited, and other programs need some.
const MAX_WATCHES: usize = 8192;

const EVENTS: WatchFlags = WatchFlags::ALL_EVENTS
    .difference(WatchFlags::ACCESS.union(WatchFlags::OPEN).union(WatchFlags::CLOSE_NOWRITE));

/// File systems that change only through this kernel, so that inotify sees every change.
const LOCAL_FILE_SYSTEMS: [u32; 10] = [
    0x0000_ef53, // ext2, ext3, ext4
    0x5846_5342, // XFS
    0x9123_683e, // Btrfs
    0x0102_1994, // tmpfs
    0x794c_7630, // overlayfs
    0xf2f5_2010, // F2FS
    0x2fc1_2fc1, // ZFS
    0xca45_1a4e, // bcachefs
    0x7371_7368, // SquashFS
    0xe0f5_e1e2, // EROFS
];

pub struct Watches {
    /// Made on first use: a user has few instances.
    notifier: Option<OwnedFd>,
    legacy: Option<Legacy>,
    by_handle: HashMap<Id, i32>,
    /// How many handles share each watch.
    users: HashMap<i32, usize>,
}

impl Watches {
    pub fn new() -> Self {
        let legacy = Legacy::new().ok();
        Self { notifier: None, legacy, by_handle: HashMap::new(), users: HashMap::new() }
    }

    /// A descriptor for the Sentry. Adding a watch takes a path, so it can only read.
    pub fn notifier(&mut self) -> Result<OwnedFd> {
        let notifier = match self.notifier.take() {
            Some(notifier) => notifier,
            None => {
                let notifier = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
                self.legacy.iter().for_each(|legacy| legacy.add(notifier.as_fd()));
                notifier
            }
        };
        rustix::io::fcntl_dupfd_cloexec(self.notifier.insert(notifier), 0)
    }

    fn add(&mut self, id: Id, directory: &OwnedFd) -> Result<i32> {
        if let Some(&watch) = self.by_handle.get(&id) {
            return Ok(watch);
        }
        if self.users.len() >= MAX_WATCHES {
            return Err(Errno::NOSPC);
        }
        let notifier = self.notifier.as_ref().ok_or(Errno::INVAL)?;
        let watch = inotify::add_watch(notifier, path_of(directory), EVENTS)?;
        self.by_handle.insert(id, watch);
        *self.users.entry(watch).or_default() += 1;
        Ok(watch)
    }

    pub fn remove(&mut self, id: Id) {
        let Some(watch) = self.by_handle.remove(&id) else { return };
        match (self.users.remove(&watch), &self.notifier) {
            (Some(users @ 2..), _) => drop(self.users.insert(watch, users - 1)),
            // This fails only if the directory is gone, and the watch with it.
            (_, Some(notifier)) => drop(inotify::remove_watch(notifier, watch)),
            (_, None) => {}
        }
    }
}

impl Server {
    pub(super) fn watch(&mut self, id: Id) -> Result<i32> {
        let directory = self.listable(id)?;
        let local = LOCAL_FILE_SYSTEMS.contains(&(self.stat_fs(id)?.magic as u32));
        // Events carry names, and would tell of a hidden entry.
        if !local || directory.place.guards.hides_within(&directory.place.path) {
            return Err(Errno::OPNOTSUPP);
        }
        self.watches.add(id, &directory.fd)
    }
}
