//! What is known of a host directory's entries. [`Directory`](super::Directory) keeps it true.

use foldhash::HashMap;
use ravelin_abi::fs::Mode;
use ravelin_gofer::{Listed, Stat, Watch};

use super::Found;
use crate::fs::host::read_ahead::Progress;
use crate::fs::host::{Volume, kind};
use crate::vfs::{DirEntry, Name};

/// The guest chooses how many missing names it asks for.
const MAX_MISSING: usize = 4096;

/// No directory is listed unasked before this many of its names have been looked up.
const LOOKUPS_BEFORE_LISTING: u64 = 16;

/// Listing about this many bytes of a directory takes as long as one lookup.
const BYTES_PER_LOOKUP: u64 = 256;
/// About how many bytes of a directory an entry takes.
const BYTES_PER_ENTRY: u64 = 32;

#[derive(Default)]
pub struct Cache {
    /// When all of this was fetched, unless the directory is watched.
    pub epoch: u64,
    pub watch: Option<Watch>,
    pub cannot_be_watched: bool,
    /// A watch that has no events ends at each change, so a busy directory is cheaper unwatched. These
    /// count the requests to go unwatched for: after the next end, and from now on.
    pub backoff: usize,
    pub requests_to_wait: usize,
    pub own: Option<Stat>,
    /// Whether names have changed since `own` was fetched, and with them its times and size.
    pub own_is_dated: bool,
    pub names: HashMap<Name, Known>,
    missing: usize,
    /// The events expected for the guest's own changes, which `names` has already. A host event can
    /// be mistaken for one of these only with the opposite event in between.
    pub own_events: HashMap<Name, u32>,
    /// Whether a name that is not in `names` does not exist.
    pub is_complete: bool,
    /// How many requests a complete cache would have saved.
    lookups: u64,
    /// How many entries the last listing had. This outlives the listing.
    pub last_count: usize,
    pub listing: Option<Listing>,
    /// How many of `names` were prefetched, and are not yet counted against the dentry cache.
    pub uncounted: usize,
}

pub struct Listing {
    /// In the host's order.
    pub entries: Vec<DirEntry>,
    /// How far the guest has come in opening the files, once it has opened one.
    pub progress: Option<Progress>,
}

pub enum Known {
    Missing,
    /// Something has happened to this name since it was fetched.
    Changed,
    Present(Found, Freshness),
}

/// How many of a file's cached attributes still hold. Its identity and its type always do.
#[derive(Clone, Copy)]
pub enum Freshness {
    /// All do. They were fetched in this epoch.
    Fetched(u64),
    /// The file has been written, which leaves its mode and owners.
    Written,
    /// None do, since the guest has changed the file.
    Stale,
}

impl Known {
    /// The file, if all of its attributes hold in `epoch`.
    pub fn with_attributes(&self, epoch: u64) -> Option<&Found> {
        let Self::Present(file, Freshness::Fetched(fetched)) = self else { return None };
        // A change through another name raises no event here.
        Some(file).filter(|file| file.stat.nlink <= 1 || *fetched == epoch)
    }

    /// The file, if its mode and owners hold in `epoch`.
    pub fn with_permissions(&self, epoch: u64) -> Option<&Found> {
        // A write may clear these bits.
        let is_set_id =
            |file: &Stat| Mode::new(file.mode).intersects(Mode::SET_UID | Mode::SET_GID);
        match self {
            Self::Present(file, Freshness::Written) => {
                Some(file).filter(|file| file.stat.nlink <= 1 && !is_set_id(&file.stat))
            }
            _ => self.with_attributes(epoch),
        }
    }
}

impl From<Vec<DirEntry>> for Listing {
    fn from(entries: Vec<DirEntry>) -> Self {
        Self { entries, progress: None }
    }
}

impl Cache {
    pub fn new(epoch: u64, own: Stat) -> Self {
        Self { epoch, own: Some(own), ..Self::default() }
    }

    pub fn clear(&mut self) {
        self.names.clear();
        self.own_events.clear();
        (self.own, self.listing) = (None, None);
        (self.missing, self.lookups, self.is_complete) = (0, 0, false);
    }

    /// Caches each entry as the returned iterator yields it.
    pub fn learn_entries(
        &mut self,
        volume: &Volume,
        epoch: u64,
        entries: Vec<Listed>,
    ) -> impl Iterator<Item = DirEntry> {
        self.names.reserve(entries.len());
        entries.into_iter().map(move |Listed { name, stat, target }| {
            let file = Found { stat, target: target.map(Name::from) };
            self.names.insert(name.clone(), Known::Present(file, Freshness::Fetched(epoch)));
            DirEntry { name, number: volume.number(&stat), kind: kind(&stat) }
        })
    }

    /// Counts the lookup of an unknown name. Returns whether such lookups have by now cost as much
    /// as a listing would, and then starts counting again.
    pub fn has_earned_listing(&mut self) -> bool {
        self.lookups += 1;
        // Some file systems give a directory's size in entries, others give it no blocks, and an
        // overlay gives the size of one layer.
        let size = self.own.map_or(u64::MAX, |own| own.size.max(own.blocks * 512));
        let size = size.max(self.last_count as u64 * BYTES_PER_ENTRY);
        let has_earned = self.lookups >= LOOKUPS_BEFORE_LISTING.max(size / BYTES_PER_LOOKUP);
        if has_earned {
            self.lookups = 0;
        }
        has_earned
    }

    pub fn names_changed(&mut self) {
        (self.own_is_dated, self.listing) = (true, None);
    }

    /// Records a name that is not known to exist, and bounds the number of such names.
    pub fn note_absence(&mut self, name: &[u8], known: Known) {
        self.missing += 1;
        if self.missing > MAX_MISSING.max(self.names.len() / 2) {
            self.names.retain(|_, known| matches!(known, Known::Present(..)));
            (self.missing, self.is_complete) = (0, false);
        }
        self.names.insert(name.into(), known);
    }
}
