//! Holds back from the host what a guest writes to an [autorun place](crate::autorun).
//!
//! The guest can never write to the host's file in a place. It writes to [a held
//! version](super::held_names), which it sees under the original name, so its programs work as
//! usual. When the guest has finished, the file is [reconciled](reconcile): the harmless part reaches
//! the host as a copy, and the user is told about the rest.

mod git_exclude;
mod git_folders;
mod reconcile;
mod removed;

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use self::reconcile::copy_as;
use self::removed::Removed;
use super::names::kind;
use super::resolve::Located;
use super::{Server, held_names, reopen};
use crate::Grant;
use crate::autorun::{Format, Place, Places, is_git_folder};
use crate::paths::is_within;
use crate::protocol::{At, Found, Id};
use crate::stderr::Messages;

/// Each of the sets below is emptied at this size, which costs only repeated work.
const MAX_REMEMBERED: usize = 1 << 14;

pub struct Holds {
    /// The places of each grant.
    places: Vec<Places>,
    /// The folders that have been scanned for settings that point to more places.
    scanned: HashSet<(usize, PathBuf)>,
    /// For each handle that has a held file open for writing, the file's directory and name.
    writers: HashMap<Id, (Located, Vec<u8>)>,
    removed: Removed,
    /// Folders that the current request may turn into a git folder, or into the `hooks` of one.
    possible_git_folders: Vec<Located>,
    told: HashSet<String>,
    messages: Messages,
}

impl Holds {
    /// Must be called before the process is confined.
    pub fn new(grants: &[Grant]) -> Self {
        Self {
            places: grants.iter().map(|grant| grant.autorun.clone()).collect(),
            scanned: HashSet::new(),
            writers: HashMap::new(),
            removed: Removed::default(),
            possible_git_folders: Vec::new(),
            told: HashSet::new(),
            messages: Messages::new(),
        }
    }

    /// Must be called when folders have moved.
    pub fn forget_scans(&mut self) {
        self.scanned.clear();
    }

    /// Tells the user, once, that the file at `path` is held back: only these `settings`, or all of
    /// it if the list is empty.
    fn tell(&mut self, path: &Path, place: Place, settings: &[String]) {
        let held = text(&held_names::of(path.file_name().unwrap_or_default().as_bytes()));
        let path = text(path.as_os_str().as_bytes());
        let part = if settings.is_empty() { String::new() } else { settings.join(", ") + " in " };
        self.say(format!(
            "held back {part}{path} ({}), which could run a program on the host; review the \
             sandbox's version, {held} in that folder, or name the path with --rw",
            place.what
        ));
    }

    /// Must be called before the held version of `path`, which is in `directory`, is replaced or
    /// removed. If the host's file is newer, the guest cannot see the held version that it is
    /// discarding, so the user is told.
    fn tell_of_outdated(&mut self, directory: &Located, path: &Path) {
        let name = path.file_name().unwrap_or_default().as_bytes();
        if *directory.stored_name(name) == *name
            && directory.stat_entry(&held_names::of(name)).is_ok()
        {
            let path = text(path.as_os_str().as_bytes());
            self.say(format!("discarded the version of {path} that was held back earlier, as yours has changed since"));
        }
    }

    fn say(&mut self, message: String) {
        let line = self.messages.line(&message);
        if self.told.len() >= MAX_REMEMBERED {
            self.told.clear();
        }
        if self.told.insert(line.clone()) {
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }
}

fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).escape_debug().to_string()
}

impl Server {
    /// The name under which a new entry is to be stored.
    pub(super) fn name_for_new(
        &mut self,
        directory: &Located,
        name: &[u8],
        kind: FileType,
    ) -> Result<Vec<u8>> {
        self.guard_git_folder(directory, name)?;
        let place =
            (kind != FileType::Directory).then(|| self.place_of(directory, name, kind)).flatten();
        let Some((path, _)) = place else { return Ok(name.into()) };
        // The host will see only whether the held name is taken.
        directory.check_free(name)?;
        self.holds.removed.restore(directory, &path)?;
        Ok(held_names::of(name))
    }

    /// Renames the entry `stored` of `source` to what the guest calls `name` in `directory`.
    pub(super) fn move_in(
        &mut self,
        source: &Located,
        stored: &[u8],
        directory: &Located,
        name: &[u8],
        flags: RenameFlags,
    ) -> Result<()> {
        self.guard_git_folder(directory, name)?;
        let file = source.stat_entry(stored)?;
        if file.is_directory() && directory.place.holds_back() && name.eq_ignore_ascii_case(b".git")
        {
            self.guard_dot_git(&source.child(stored)?)?;
        }
        // `mv` then copies the files, and each is checked separately.
        if file.is_directory() && self.moves_a_place(source, stored, directory, name) {
            return Err(Errno::XDEV);
        }
        let found = (!file.is_directory()).then(|| self.place_of(directory, name, kind(&file)));
        if let Some((path, place)) = found.flatten() {
            return self.reconcile(source, stored, directory, &path, place);
        }
        self.renamer.rename((&source.fd, stored), (&directory.fd, name), flags)?;
        directory.drop_held(name);
        Ok(())
    }

    /// Whether the rename of a folder would take files out of a place, or bring them into one.
    fn moves_a_place(
        &mut self,
        source: &Located,
        old: &[u8],
        directory: &Located,
        new: &[u8],
    ) -> bool {
        if !directory.place.holds_back() {
            return false;
        }
        let has = |entry: &OsStr| {
            source.stat_entry(&[old, b"/", entry.as_bytes()].concat()) != Err(Errno::NOENT)
        };
        let path = directory.real_path().join(OsStr::from_bytes(new));
        let places = self.places_around(directory.place.grant, &path);
        places.find_for_folder(&path, is_git_folder, has).is_some()
            || self.place_of(source, old, FileType::RegularFile).is_some()
    }

    /// Fails unless a file of this `kind` can be exchanged with `name` without holding anything
    /// back.
    pub(super) fn check_plain(
        &mut self,
        directory: &Located,
        name: &[u8],
        kind: FileType,
    ) -> Result<()> {
        let is_plain =
            *directory.stored_name(name) == *name && self.place_of(directory, name, kind).is_none();
        // `EINVAL` is how a file system reports that it does not support `RENAME_EXCHANGE`.
        if is_plain { self.guard_git_folder(directory, name) } else { Err(Errno::INVAL) }
    }

    /// Whether `file` is the host's own version of a file in a place.
    pub(super) fn is_hosts_autorun_file(&mut self, file: &Located) -> bool {
        self.place_of_hosts(file).is_some()
    }

    /// Whether setting `mode` would make a host file in a place newly executable.
    pub(super) fn makes_executable(&mut self, file: &Located, mode: u32) -> bool {
        reconcile::gains_execution(file.stat.mode, mode)
            && self.place_of_hosts(file).is_some_and(|place| place.format == Format::Opaque)
    }

    /// If `file`, which `at` names, is the host's own version of a file in a place, makes a held
    /// copy for the guest to open with `flags`. Returns whether it made a copy.
    pub(super) fn copy_if_held(&mut self, at: At, file: &Located, flags: OFlags) -> Result<bool> {
        let directory = self.file_of(at.handle)?;
        self.guard_git_folder(&directory, at.name)?;
        let Some(place) = self.place_of_hosts(file) else { return Ok(false) };
        file.check_changeable()?;
        // The copy is stored under a name in the place, so the guest must have used that name, and
        // not a handle or another hard link.
        if at.name.is_empty() || self.place_of(&directory, at.name, FileType::RegularFile).is_none()
        {
            return Err(Errno::ROFS);
        }
        reopen(&file.fd, flags - OFlags::TRUNC)?;
        self.holds.tell_of_outdated(&directory, &file.real_path());
        let contents = std::fs::File::from(reopen(&file.fd, OFlags::RDONLY)?);
        copy_as(&directory, &held_names::of(at.name), contents, &file.stat)?;
        if place.format == Format::Opaque {
            self.holds.tell(&file.real_path(), place, &[]);
        }
        Ok(true)
    }

    /// If the guest has just opened a held file for writing, arranges to reconcile the file when
    /// the guest closes it.
    pub(super) fn reconcile_on_release(&mut self, at: At, opened: &mut Found) {
        let Some((id, directory)) = opened.handle.zip(self.held_entry(at)) else { return };
        // Tell the user now, since the sandbox may be killed before it closes the file.
        if let Some((path, place)) = self.place_of(&directory, at.name, FileType::RegularFile)
            && place.format == Format::Opaque
            && !self.holds.removed.has(&path)
        {
            self.holds.tell(&path, place, &[]);
        }
        self.holds.writers.insert(id, (directory, at.name.into()));
        opened.needs_prompt_release = true;
    }

    pub(super) fn reconcile_released(&mut self, id: Id) {
        if let Some((directory, name)) = self.holds.writers.remove(&id) {
            self.reconcile_held(&directory, &name);
        }
    }

    /// Reconciles the file that `at` names, if it is held.
    pub(super) fn reconcile_entry(&mut self, at: At) {
        if let Some(directory) = self.held_entry(at) {
            self.reconcile_held(&directory, at.name);
        }
    }

    fn reconcile_held(&mut self, directory: &Located, name: &[u8]) {
        let held = held_names::of(name);
        match self.move_in(directory, &held, directory, name, RenameFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => tracing::warn!("cannot reconcile {}: {error}", held.escape_ascii()),
        }
    }

    /// The directory of `at`, if `at` names a held file.
    fn held_entry(&mut self, at: At) -> Option<Located> {
        self.file_of(at.handle).ok().filter(|it| *it.stored_name(at.name) != *at.name)
    }

    /// The path and the place that a file of this `kind` would have if it were called `name`.
    fn place_of(
        &mut self,
        directory: &Located,
        name: &[u8],
        kind: FileType,
    ) -> Option<(PathBuf, Place)> {
        if !directory.place.holds_back() {
            return None;
        }
        let path = directory.real_path().join(OsStr::from_bytes(name));
        let places = self.places_around(directory.place.grant, &path);
        let place = match kind {
            FileType::Directory | FileType::Symlink => places.find_for_link(&path, is_git_folder),
            _ => places.find(&path, is_git_folder),
        };
        place.map(|place| (path, place))
    }

    fn place_of_hosts(&mut self, file: &Located) -> Option<Place> {
        if !file.place.holds_back() || !file.stat.is_regular() || file.stat.nlink == 0 {
            return None;
        }
        let path = file.real_path();
        if path.file_name().and_then(|name| held_names::shown(name.as_bytes())).is_some() {
            return None;
        }
        let places = self.places_around(file.place.grant, &path);
        places.find(&path, is_git_folder).or_else(|| places.find_linked(&file.stat))
    }

    /// The grant's places, including those that the settings in the parent folders of `path` point
    /// to.
    fn places_around(&mut self, grant: usize, path: &Path) -> &Places {
        let (Holds { places, scanned, .. }, root) =
            (&mut self.holds, &self.roots[grant].place.path);
        if scanned.len() >= MAX_REMEMBERED {
            scanned.clear();
        }
        let is_below_root = |it: &&Path| is_within(it, root) && it.as_os_str() != root.as_os_str();
        for folder in path.ancestors().skip(1).take_while(is_below_root) {
            if !scanned.insert((grant, folder.into())) {
                break;
            }
            places[grant].scan(folder);
        }
        &places[grant]
    }
}
