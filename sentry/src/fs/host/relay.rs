//! Passes the host's edits on to the guest's inotify.
//!
//! The VFS reports the guest's own changes itself, so the host's events for them are dropped.
//! A directory whose watch has no events is listed instead: at intervals, whenever it may have changed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use ravelin_abi::fs::InotifyMask;
use ravelin_gofer::{Change, Stat, Watch};

use super::{Directory, Host};
use crate::sync::{Mutex, rank};
use crate::vfs::{Dentry, Name};
use crate::wait::park;

const SCAN_INTERVAL: Duration = Duration::from_millis(250);

/// The host's cookies get this bit, which keeps them apart from the guest's.
const HOST_COOKIE: u32 = 1 << 31;

/// What all host file systems share.
#[derive(Default)]
pub struct Relays {
    /// Whether the guest has ever listened to a host directory.
    is_used: AtomicBool,
    is_listening: AtomicBool,
    is_scanning: AtomicBool,
    /// The directories that are listed at intervals.
    scanned: Mutex<Vec<Weak<Directory>>>,
}

impl Relays {
    pub fn is_used(&self) -> bool {
        self.is_used.load(Ordering::SeqCst)
    }
}

/// The relay's state for one directory.
#[derive(Default)]
pub struct Relay {
    /// The guest's dentry for the directory, once the guest watches it.
    dentry: Mutex<Weak<Dentry>>,
    /// The entries that the guest is changing. An empty name is the directory itself.
    being_edited: Mutex<Vec<Name>>,
    /// The directory's version when it was last listed for `scan`.
    scanned_version: AtomicU64,
    /// The entries as last seen, if there are no events.
    scan: Mutex<Option<BTreeMap<Name, Stat>>, { rank::HOST_SCAN }>,
}

impl Relay {
    fn dentry(&self) -> Option<Arc<Dentry>> {
        self.dentry.lock().upgrade().filter(|it| it.inode().may_be_watched())
    }

    fn is_being_edited(&self, name: &[u8]) -> bool {
        self.being_edited.lock().iter().any(|it| **it == *name)
    }

    pub fn pass_on(&self, change: &Change) {
        let Some(dentry) = self.dentry() else { return };
        match change {
            Change::Event { name, mask, cookie, .. } if !self.is_being_edited(name) => {
                let mask = InotifyMask::from_bits_truncate(*mask);
                let cookie = if *cookie == 0 { 0 } else { cookie | HOST_COOKIE };
                // The parent reports a directory's move and deletion, and gets those events first.
                let of_self =
                    InotifyMask::MOVE_SELF | InotifyMask::DELETE_SELF | InotifyMask::UNMOUNT;
                if !mask.intersects(of_self) {
                    dentry.notify_host_edit(mask, cookie, name);
                }
            }
            Change::Overflow => dentry.notify_overflow(),
            _ => {}
        }
    }
}

impl Directory {
    /// Starts reporting the host's edits here to the watchers of `dentry` and of the files in it.
    pub fn relay_to(self: &Arc<Self>, host: &Arc<Host>, dentry: &Arc<Dentry>) {
        *self.relay.dentry.lock() = Arc::downgrade(dentry);
        let relays = &host.relays;
        relays.is_used.store(true, Ordering::SeqCst);
        let watch = self.upgrade_watch(host, Watch::has_events);
        if watch.is_some_and(Watch::has_events) {
            return start(host, &relays.is_listening, Host::listen);
        }
        let mut scan = self.relay.scan.lock();
        if scan.is_none() {
            *scan = Some(self.entries(host).unwrap_or_default());
            relays.scanned.lock().push(Arc::downgrade(self));
            start(host, &relays.is_scanning, Host::scan);
        }
    }

    fn entries(&self, host: &Host) -> Option<BTreeMap<Name, Stat>> {
        let (mut entries, mut cookie) = (BTreeMap::new(), Some(0));
        while let Some(from) = cookie {
            let part = host.gofer().list(self.handle(), from).ok()?;
            entries.extend(part.entries.into_iter().map(|it| (it.name, it.stat)));
            cookie = part.next;
        }
        Some(entries)
    }

    /// Reports how the entries differ from the last scan. Returns whether to scan again.
    fn scan(self: &Arc<Self>, host: &Arc<Host>) -> bool {
        let watch = self.upgrade_watch(host, |_| true);
        let version = self.version(host);
        let mut scan = self.relay.scan.lock();
        let Some((dentry, old)) = self.relay.dentry().zip(scan.take()) else {
            return false;
        };
        let is_unchanged = self.relay.scanned_version.swap(version, Ordering::Relaxed) == version;
        if is_unchanged && watch.is_some() {
            *scan = Some(old);
            return true;
        }
        let new = self.entries(host).unwrap_or_default();
        let mut events = Vec::new();
        for name in old.keys().chain(new.keys().filter(|name| !old.contains_key(*name))) {
            if !self.relay.is_being_edited(name) {
                let masks = differences(old.get(name), new.get(name));
                events.extend(masks.into_iter().map(|mask| (mask, name.clone())));
            }
        }
        // Another sandbox may have given its inotify instance back.
        let has_events = watch.is_some_and(Watch::has_events);
        *scan = Some(new).filter(|_| !has_events);
        drop(scan);
        events.iter().for_each(|(mask, name)| dentry.notify_host_edit(*mask, 0, name));
        if has_events {
            start(host, &host.relays.is_listening, Host::listen);
        }
        !has_events
    }
}

/// The events that would turn `old` into `new`.
fn differences(old: Option<&Stat>, new: Option<&Stat>) -> Vec<InotifyMask> {
    let of = |file: &Stat, mask| if file.is_directory() { mask | InotifyMask::ISDIR } else { mask };
    let written = [InotifyMask::MODIFY, InotifyMask::CLOSE_WRITE];
    let rights = |file: &Stat| (file.mode, file.uid, file.gid);
    let data = |file: &Stat| (file.mtime, file.size);
    match (old, new) {
        (Some(old), Some(new)) if old.identity() != new.identity() => {
            vec![of(new, InotifyMask::MOVED_TO)]
        }
        (Some(old), Some(new)) if new.is_regular() && data(old) != data(new) => written.into(),
        (Some(old), Some(new)) if rights(old) != rights(new) => vec![of(new, InotifyMask::ATTRIB)],
        (Some(old), None) => vec![of(old, InotifyMask::DELETE)],
        (None, Some(new)) if new.is_regular() => [&[InotifyMask::CREATE], &written[..]].concat(),
        (None, Some(new)) => vec![of(new, InotifyMask::CREATE)],
        _ => Vec::new(),
    }
}

/// Starts a thread for `work`, unless there is one.
fn start(host: &Arc<Host>, is_started: &AtomicBool, work: fn(&Arc<Host>)) {
    let host = host.clone();
    if !is_started.swap(true, Ordering::SeqCst)
        && let Err(error) = thread::Builder::new().spawn(move || work(&host))
    {
        tracing::warn!("cannot wait for the host's edits: {error}");
        is_started.store(false, Ordering::SeqCst);
    }
}

impl Host {
    /// Applies the host's changes as they come, for a guest that makes no syscall meanwhile.
    fn listen(self: &Arc<Self>) {
        while self.gofer().wait_for_events() {
            self.take_changes();
        }
    }

    /// Scans the directories that have no events, for as long as there are any.
    fn scan(self: &Arc<Self>) {
        loop {
            park(Some(SCAN_INTERVAL));
            self.take_changes();
            let mut kept = std::mem::take(&mut *self.relays.scanned.lock());
            kept.retain(|it| it.upgrade().is_some_and(|directory| directory.scan(self)));
            let mut scanned = self.relays.scanned.lock();
            scanned.append(&mut kept);
            if scanned.is_empty() {
                return self.relays.is_scanning.store(false, Ordering::SeqCst);
            }
        }
    }

    /// Marks the entries that the guest is about to change, until the result is dropped. No lock of
    /// a host inode may be held at either time.
    pub(super) fn own_edit(
        &self,
        entries: impl FnOnce() -> Vec<(Arc<Directory>, Name)>,
    ) -> OwnEdit<'_> {
        let mut entries = if self.relays.is_used() { entries() } else { Vec::new() };
        entries.retain(|(directory, _)| directory.relay.dentry().is_some());
        if !entries.is_empty() {
            self.take_changes();
        }
        for (directory, name) in &entries {
            directory.relay.being_edited.lock().push(name.clone());
        }
        OwnEdit { host: self, entries }
    }
}

pub(super) struct OwnEdit<'a> {
    host: &'a Host,
    entries: Vec<(Arc<Directory>, Name)>,
}

impl Drop for OwnEdit<'_> {
    fn drop(&mut self) {
        for (directory, name) in &self.entries {
            self.host.take_changes();
            let mut scan = directory.relay.scan.lock();
            if let Some(scan) = scan.as_mut().filter(|_| !name.is_empty()) {
                match self.host.gofer().stat(directory.handle(), name) {
                    Ok(stat) => scan.insert(name.clone(), stat),
                    Err(_) => scan.remove(name),
                };
            }
            drop(scan);
            let mut being_edited = directory.relay.being_edited.lock();
            let index = being_edited.iter().position(|it| it == name);
            index.map(|index| being_edited.swap_remove(index));
        }
    }
}
