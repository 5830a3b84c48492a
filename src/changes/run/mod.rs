//! The launcher's part in `ravelin do --changes`.
//!
//! Before the run it hands the Sentry what earlier runs have left. After it, it [`receive`]s what the
//! overlays hold, [`complete`]s that with what they still showed of the host, and [`record`]s what the
//! host has at each path. It reads the host itself, and only as far as the sandbox was shown it.

mod complete;
mod receive;
mod record;
mod resume;
mod scope;
pub mod wire;

use std::hash::{BuildHasher, RandomState};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::SystemTime;

use ravelin_gofer::{Grant, Rights};
use ravelin_sentry::fs::kept::{Record, Time};

use self::receive::{Receiver, Tree};
use self::record::Recorder;
use self::scope::Scope;
use super::manifest::Anchor;
use super::store::{BLOBS, Purpose, Store};
use super::{counted, name::Name};
use crate::failure::{Attempt, Failure, Result};
use crate::launch::channel::Verdict;
use crate::spec::SandboxSpec;

/// One run with a changes folder, which it keeps locked.
pub struct Session {
    store: Store,
    scope: Scope,
    started: Time,
    /// The most data that the sandbox can hold.
    disk: Option<u64>,
    sentry: UnixStream,
    /// For each overlay. There are none if the sandbox never came to run anything.
    received: Option<Result<Vec<Tree>>>,
}

/// What the Sentry gets.
pub struct Handover {
    /// For each overlay, in the order of the mounts.
    pub records: Vec<Vec<Record>>,
    /// A byte from this ends the sandbox, and asks for what the overlays hold.
    pub launcher: OwnedFd,
}

impl Session {
    /// Also hides the changes folder from the sandbox.
    pub fn open(given: &Path, spec: &mut SandboxSpec) -> Result<(Self, Handover)> {
        let refuse = |cause| {
            Failure::new(format_args!("cannot use the changes folder {}: {cause}", given.display()))
        };
        let real = given.canonicalize().ok();
        let mut shown = spec.mounts.iter().filter_map(|mount| mount.grant());
        if shown.any(|grant| real.as_ref().is_some_and(|real| grant.path.starts_with(real))) {
            return Err(refuse("the sandbox would be shown it; name another folder".into()));
        }
        let mut store = Store::open(given, Purpose::Run)?;
        for grant in spec.mounts.iter_mut().filter_map(|mount| mount.grant_mut()) {
            grant.hidden.push(store.path.as_path().into());
        }
        let (started, mut scope) = (now(), Scope::new(spec)?);
        anchor(&mut store, &scope).map_err(refuse)?;
        store.manifest.working.iter().for_each(|it| scope.keep_rootfs_out_of(&it.path));
        let records = resume::records(&mut store.manifest.entries, &mut scope);
        let (sentry, launcher) = UnixStream::pair().to("make a socket pair")?;
        let session =
            Self { store, scope, started, disk: spec.limits.disk, sentry, received: None };
        Ok((session, Handover { records, launcher: launcher.into() }))
    }

    /// The gofer's last grant, which is mounted nowhere.
    pub fn blobs(&self) -> Grant {
        Grant::new(self.store.path.as_path().join(BLOBS), Rights::Read)
    }

    /// Has the Sentry end all that runs and say what has changed, unless that has been done.
    pub fn collect(&mut self) {
        self.received.get_or_insert_with(|| {
            Receiver::new(&self.sentry, self.disk, &mut self.store.blobs).receive(&self.scope)
        });
    }

    /// Replaces what the folder holds. If that fails, all is as it was, and the verdict says so.
    pub fn finish(mut self, verdict: Verdict) -> Verdict {
        let saved = self.received.take().unwrap_or(Ok(Vec::new())).and_then(|it| self.keep(it));
        let path = self.store.path.clone();
        self.store.close();
        let Err(loss) = saved else { return verdict };
        let cause = verdict.err().unwrap_or(loss).message;
        Err(Failure::new(format_args!(
            "{cause}; no change of this run is kept, and {path} is as before"
        )))
    }

    fn keep(&mut self, trees: Vec<Tree>) -> Result<()> {
        if trees.is_empty() {
            return Ok(());
        }
        let Store { manifest, blobs, .. } = &mut self.store;
        let (mut entries, mut left_out) = (manifest.entries.clone(), Vec::new());
        entries.retain(|path, _| self.scope.keeper(path).is_none());
        for (index, mut tree) in trees.into_iter().enumerate() {
            let mut view = self.scope.view(index);
            complete::complete(&mut tree, &mut view, blobs)?;
            let (earlier, started) = (&manifest.entries, self.started);
            entries.append(&mut Recorder { view, blobs, earlier, started }.record(&mut tree)?);
            left_out.append(&mut tree.left_out);
        }
        manifest.entries = entries;
        // What this run was not shown may have been in a folder that it has removed.
        while let impossible @ [_, ..] = &Vec::from_iter(manifest.impossible().cloned())[..] {
            impossible.iter().for_each(|path| _ = manifest.entries.remove(path));
        }
        manifest.applied.clear();
        self.store.commit().to("write the list of changes")?;
        if let Some((path, why)) = left_out.first() {
            let all = counted(left_out.len(), "path");
            let path = self.store.manifest.show(path);
            crate::tell(&format!("{all} could not be kept, such as {path:.200}: {why}"));
        }
        Ok(())
    }
}

/// Ties the changes to this run's folders, or says why they do not belong there.
fn anchor(Store { manifest, .. }: &mut Store, scope: &Scope) -> Result<(), String> {
    let anchor = |path: &Option<Name>| {
        let found = path.as_ref().map(|it| Anchor::of(it.as_path()).to(format!("look at {it}")));
        found.transpose().map_err(|failure| failure.message)
    };
    let had_rootfs = manifest.rootfs.as_ref().map(|it| &it.path);
    if manifest.id != 0 && had_rootfs != scope.rootfs.as_ref() {
        let flag = had_rootfs.map_or("no --rootfs".into(), |it| format!("--rootfs {it}"));
        return Err(format!("it was made with {flag}; do the same, or name another folder"));
    }
    manifest.rootfs = anchor(&scope.rootfs)?;
    match (&manifest.working, &scope.working) {
        (_, None) => {}
        (Some(old), Some(new)) if !old.path.is_within(new) => {
            let mut above = new.ancestors().chain([new.clone()]);
            if !new.is_within(&old.path) || !old.holds() {
                let old = &old.path;
                return Err(format!(
                    "its changes are to {old}; start there, or name another folder"
                ));
            } else if above.any(|it| manifest.entries.get(&it).is_some_and(|it| !it.is_folder())) {
                return Err(format!("its changes have removed {new}; start in {}", old.path));
            }
        }
        (_, working) => manifest.working = anchor(working)?,
    }
    if manifest.id == 0 {
        manifest.id = RandomState::new().hash_one(0) | 1;
    }
    Ok(())
}

fn now() -> Time {
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    (since.as_secs() as i64, since.subsec_nanos())
}
