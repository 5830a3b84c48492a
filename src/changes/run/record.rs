//! Pairs each path of a [`Tree`] with what the host had there when it first changed.
//!
//! That is read now, after the run. A host file that has changed since the run began may be newer
//! than what the guest saw, so it is a conflict whatever the Sentry says.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use ravelin_gofer::Stat;
use ravelin_sentry::fs::kept::{Meta, Time};

use super::receive::Tree;
use super::scope::View;
use crate::changes::blobs::Blobs;
use crate::changes::data::is_text;
use crate::changes::entry::{Entry, Version};
use crate::changes::host::{self, time};
use crate::changes::manifest::Entries;
use crate::changes::name::Name;
use crate::failure::{Attempt, Result};

pub struct Recorder<'a> {
    pub view: View<'a>,
    pub blobs: &'a mut Blobs,
    /// What the run began with.
    pub earlier: &'a Entries,
    pub started: Time,
}

type Pending = BTreeMap<Name, Option<Version>>;

impl Recorder<'_> {
    pub fn record(mut self, tree: &mut Tree) -> Result<Entries> {
        let spared: BTreeSet<_> = tree.left_out.iter().map(|(path, _)| path).collect();
        let (mut pending, mut entries) = (tree.files.clone(), Entries::new());
        // What is added on the way is below the path at hand, and so comes later.
        while let Some((path, new)) = pending.pop_first() {
            let entry = self.entry(&path, new, tree).to(format_args!("read the host's {path}"))?;
            let hides_host = entry.was_folder() && !tree.is_in_place(&path);
            if entry.versions().next().is_some() {
                entries.insert(path.clone(), entry);
            }
            if hides_host && !self.remove_children(&path, &mut pending, &spared) {
                mark_unseen(&mut entries, path);
            }
        }
        self.drop_idle_folders(&mut entries);
        Ok(entries)
    }

    fn entry(&mut self, path: &Name, mut new: Option<Version>, tree: &Tree) -> io::Result<Entry> {
        let origin = tree.origins.get(path).filter(|(origin, _)| origin == path);
        match self.earlier.get(path) {
            Some(earlier) if earlier.new == new || !self.is_on_host(path, earlier) => {
                return Ok(Entry { new, ..earlier.clone() });
            }
            _ => {}
        }
        let stat = self.view.look(path);
        let old = stat.map(|stat| self.capture(path, &stat)).transpose()?.flatten();
        if let (Some(old), Some(new), Some((_, mode))) = (&old, &mut new, origin)
            && old.is_folder()
            && new.is_folder()
            && new.meta.mode == *mode
        {
            // Any difference is the host's doing.
            new.meta.mode = old.meta.mode;
        }
        let is_raced = match stat {
            Some(stat) if stat.is_directory() => false,
            Some(stat) => self.has_changed(&stat) || self.was_covered(path),
            None => origin.is_some() && !tree.is_folder(path),
        };
        let entry = Entry::new(old, new);
        Ok(Entry { is_raced: is_raced && !entry.is_quiet(), ..entry })
    }

    /// Whether the earlier change has reached the host, by hand or by an interrupted `apply`. Then
    /// that is what the next one begins with.
    fn is_on_host(&mut self, path: &Name, earlier: &Entry) -> bool {
        match (self.view.look(path), &earlier.new) {
            _ if earlier.is_quiet() => false,
            (Some(stat), Some(new)) if stat.mode == new.meta.mode => {
                self.view.host.holds(path, &stat, new).unwrap_or(false)
            }
            (stat, new) => stat.is_none() && new.is_none(),
        }
    }

    /// The data is kept only if a diff would show it.
    fn capture(&mut self, path: &Name, stat: &Stat) -> io::Result<Option<Version>> {
        self.view.host.version(path, stat, |file, size| match is_text(file, size)? {
            true => self.blobs.add(size, |sink| sink.drain(file)),
            false => host::digest(file, size),
        })
    }

    /// A time in the future comes from a file server's clock, and says nothing.
    fn has_changed(&self, stat: &Stat) -> bool {
        (self.started..super::now()).contains(&time(stat.ctime))
    }

    /// Whether an earlier run had removed a folder above it, so that the guest could not see it.
    fn was_covered(&self, path: &Name) -> bool {
        path.ancestors().any(|above| self.earlier.get(&above).is_some_and(|it| !it.is_folder()))
    }

    /// Counts what is in the host's folder as removed. Says whether the guest could see all of that.
    fn remove_children(
        &mut self,
        folder: &Name,
        pending: &mut Pending,
        spared: &BTreeSet<&Name>,
    ) -> bool {
        let earlier = self.earlier.get(folder);
        // What the host has added since an earlier run removed it is not the guest's to remove.
        let (children, mut saw_all) = if earlier.is_some_and(|it| !it.is_folder()) {
            let below = self.earlier.range(folder.below()).map(|(path, _)| path);
            let children = below.filter(|path| path.parent().as_ref() == Some(folder));
            (children.cloned().collect(), true)
        } else if !self.view.look(folder).is_some_and(|stat| stat.is_directory()) {
            return true;
        } else {
            let listed = self.view.host.children(folder).ok().filter(|_| !spared.contains(folder));
            listed.map_or((Vec::new(), false), |children| (children, true))
        };
        for child in children {
            let is_known = self.earlier.contains_key(&child) && self.view.keeps(&child);
            let is_shown = is_known || self.view.look(&child).is_some();
            match is_shown && !spared.contains(&child) {
                true => _ = pending.entry(child).or_default(),
                false => saw_all = false,
            }
        }
        saw_all
    }

    /// Those that hold no change, and that are as on the host or only Ravelin has touched or made.
    fn drop_idle_folders(&self, entries: &mut Entries) {
        let folders = entries.iter().rev().filter(|(_, entry)| entry.is_folder());
        for path in folders.map(|(path, _)| path.clone()).collect::<Vec<_>>() {
            let entry = &entries[&path];
            let facts =
                |it: &Option<Version>| it.as_ref().map(|it| Meta { changed: (0, 0), ..it.meta });
            let is_mount_point = entry.old.is_none() && !self.earlier.contains_key(&path);
            let is_idle = facts(&entry.old) == facts(&entry.new)
                || self.view.is_needed(&path) && (entry.is_quiet() || is_mount_point);
            if is_idle && entries.range(path.below()).next().is_none() {
                entries.remove(&path);
            }
        }
    }
}

/// Marks a folder, and those above it that are removed with it.
fn mark_unseen(entries: &mut Entries, folder: Name) {
    for path in [folder.clone()].into_iter().chain(folder.ancestors()) {
        match entries.get_mut(&path) {
            Some(entry) if !entry.is_folder() => entry.holds_unseen = true,
            _ => break,
        }
    }
}
