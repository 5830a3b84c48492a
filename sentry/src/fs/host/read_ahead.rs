//! Opens files before they are asked for, when the guest goes through a directory in a known
//! [`Order`].
//!
//! An open descriptor keeps its inode number from being reused. So one that has a file's identity
//! is that file, whatever has happened to its name. If the file has changed since, an overlay may have
//! copied it, and the descriptor is not used.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::OwnedFd;

use ravelin_abi::fs::FileType;
use ravelin_gofer::{Opened, Prefetch, Stat};

use super::{Directory, Host};
use crate::vfs::{DirEntry, Name};

/// The most files that are opened at once.
const BATCH: usize = 32;

/// The most descriptors opened ahead. A directory's stay open while its subdirectories are read.
const WAITING: usize = 8 * BATCH;

/// How many files the guest may pass over and still be following an order.
const MAX_SKIPPED: usize = 4;

/// How many opens in one directory may look for another order, each of which sorts the files.
const MAX_SEARCHES: usize = 3;

/// A walk that enters this many directories and opens no file is taken to want no files.
const MAX_IDLE_DIRECTORIES: usize = 6;

/// The orders in which programs go through a directory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// As `grep -r` and `tar` do.
    #[default]
    Listed,
    /// As `git`, `rsync` and a shell's `*` do.
    ByName,
    /// As `cp -r` does.
    ByNumber,
}

#[derive(Default)]
pub struct ReadAhead {
    /// Oldest first.
    waiting: VecDeque<Opened>,
    /// How many opens in a row have followed an order. This bounds the cost of a wrong guess.
    streak: usize,
    /// The order that was last followed.
    order: Order,
    /// Whether a directory has been listed since the last was entered, as in a walk of a tree.
    has_listed: bool,
    /// How many directories have been entered since the last open.
    idle_directories: usize,
}

impl ReadAhead {
    pub fn note_listing(&mut self) {
        self.has_listed = true;
    }

    /// What to fetch of a directory that the guest is entering.
    pub fn enter_directory(&mut self) -> Prefetch {
        self.idle_directories += 1;
        let wants_files =
            self.order == Order::Listed && self.idle_directories <= MAX_IDLE_DIRECTORIES;
        match mem::take(&mut self.has_listed) {
            true => Prefetch::Listing { files: if wants_files { self.batch() } else { 0 } },
            false => Prefetch::Nothing,
        }
    }

    pub fn add(&mut self, opened: Vec<Opened>) {
        self.waiting.extend(opened);
        self.waiting.drain(..self.waiting.len().saturating_sub(WAITING));
    }

    fn batch(&self) -> usize {
        (self.streak / 2).min(BATCH)
    }

    /// The search starts at the newest, which are those of the directory that a walk is in.
    fn take(&mut self, file: &Stat) -> Option<OwnedFd> {
        let is_same = |it: &Stat| it.identity() == file.identity() && it.ctime == file.ctime;
        let index = self.waiting.iter().rposition(|it| is_same(&it.stat))?;
        self.waiting.remove(index).map(|it| it.fd)
    }
}

/// How far the guest has come in opening the regular files of one listing.
pub struct Progress {
    order: Order,
    /// Their indices in the listing, in that order.
    files: Vec<usize>,
    /// Where in `files` the next open is expected.
    cursor: usize,
    opens: usize,
    searches: usize,
}

impl Progress {
    pub fn new(listing: &[DirEntry], order: Order) -> Self {
        let is_regular = |&index: &usize| listing[index].kind == FileType::Regular;
        let mut files: Vec<_> = (0..listing.len()).filter(is_regular).collect();
        match order {
            Order::Listed => {}
            Order::ByName => files.sort_unstable_by_key(|&index| &listing[index].name),
            Order::ByNumber => files.sort_unstable_by_key(|&index| listing[index].number),
        }
        Self { order, files, cursor: 0, opens: 0, searches: 0 }
    }

    /// If `name` is about the next file in some order, moves past it. Then returns that order, and
    /// the file and those that follow, up to `count` in all.
    pub fn follow(
        &mut self,
        listing: &[DirEntry],
        name: &[u8],
        count: usize,
    ) -> Option<(Order, Vec<Name>)> {
        let place = self.find(listing, name).or_else(|| self.find_in_other_order(listing, name));
        self.opens += 1;
        self.cursor = place? + 1;
        let next = self.files[place?..].iter().take(count);
        Some((self.order, next.map(|&index| listing[index].name.clone()).collect()))
    }

    fn find(&self, listing: &[DirEntry], name: &[u8]) -> Option<usize> {
        let mut next = (self.cursor..self.files.len()).take(MAX_SKIPPED);
        next.find(|&place| *listing[self.files[place]].name == *name)
    }

    fn find_in_other_order(&mut self, listing: &[DirEntry], name: &[u8]) -> Option<usize> {
        if self.searches == MAX_SEARCHES {
            return None;
        }
        self.searches += 1;
        let Self { opens, searches, .. } = *self;
        [Order::Listed, Order::ByName, Order::ByNumber].into_iter().find_map(|order| {
            let other = Self { cursor: opens, opens, searches, ..Self::new(listing, order) };
            other.find(listing, name).inspect(|_| *self = other)
        })
    }
}

impl Host {
    /// A read-only descriptor of `file`, which has this name, if reading ahead has one.
    pub(super) fn open_ahead(
        &self,
        directory: &Directory,
        name: &[u8],
        file: &Stat,
    ) -> Option<OwnedFd> {
        let mut state = self.read_ahead.lock();
        let (ready, likely) = (state.take(file), state.order);
        let count = if ready.is_some() { 0 } else { state.batch() };
        drop(state);
        let (order, names) = directory.follow_listing(name, likely, count).unzip();
        let opened = names.filter(|names| names.len() > 1).map(|names| {
            self.gofer().open_several(directory.handle(), names.iter().map(|name| &**name))
        });
        let mut state = self.read_ahead.lock();
        state.streak = if order.is_some() { state.streak + 1 } else { 0 };
        (state.order, state.idle_directories) = (order.unwrap_or(likely), 0);
        state.add(opened.unwrap_or_default());
        ready.or_else(|| state.take(file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One entry for each letter, with falling inode numbers. Capitals are directories.
    fn listing(letters: &str) -> Vec<DirEntry> {
        let entry = |(index, letter): (usize, u8)| {
            let kind =
                if letter.is_ascii_uppercase() { FileType::Directory } else { FileType::Regular };
            DirEntry { name: [letter].into(), number: 100 - index as u64, kind }
        };
        letters.bytes().enumerate().map(entry).collect()
    }

    /// What is guessed at the last of these `opens`.
    fn guess(letters: &str, opens: &str) -> Option<(Order, String)> {
        let listing = listing(letters);
        let mut progress = Progress::new(&listing, Order::Listed);
        let guesses = Vec::from_iter(opens.bytes().map(|it| progress.follow(&listing, &[it], 3)));
        let (order, names) = guesses.into_iter().next_back()??;
        Some((order, String::from_utf8(names.concat()).unwrap()))
    }

    #[test]
    fn the_files_after_the_one_asked_for_are_chosen() {
        assert_eq!(guess("aXbYcde", "b"), Some((Order::Listed, "bcd".into())));
    }

    #[test]
    fn sorted_orders_are_recognized() {
        assert_eq!(guess("kjihgabcdefmnopq", "ab"), Some((Order::ByName, "bcd".into())));
        assert_eq!(guess("kjihgabcdefmnopq", "qp"), Some((Order::ByNumber, "pon".into())));
    }

    #[test]
    fn a_jump_is_not_followed() {
        assert_eq!(guess("abcdefghijkl", "f"), None);
        assert_eq!(guess("abcdefghijkl", "abca"), None);
    }

    #[test]
    fn a_walk_that_opens_no_file_stops_fetching_files() {
        let mut state = ReadAhead { streak: 100, ..ReadAhead::default() };
        let mut enter = || {
            state.note_listing();
            matches!(state.enter_directory(), Prefetch::Listing { files: 1.. })
        };
        assert!((0..MAX_IDLE_DIRECTORIES).all(|_| enter()) && !enter());
    }
}
