//! Mount namespaces: each is one tree of mounts.
//!
//! At the bottom of each is an empty file system that no path leads to, as Linux has `rootfs`. So
//! the root that tasks see has a parent, and can be pivoted or unmounted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ravelin_abi::fs::MountFlags;
use ravelin_abi::poll::Events;
use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, Result};

use super::Mount;
use super::propagation::CopyMode;
use super::topology::{Changes, Edit, TreeGuard, TreeId, edit};
use crate::CurrentTask;
use crate::namespace::Header;
use crate::snapshot::Persist;
use crate::vfs::{FsContext, Location, anonymous};
use crate::wait::Watcher;

#[derive(Persist)]
pub struct MountNamespace {
    pub header: Header,
    pub(super) tree: TreeId,
    /// The first tree lasts as long as the sandbox.
    _guard: Option<TreeGuard>,
}

/// Fails unless `task` may change its mount namespace.
pub fn may_mount(task: &CurrentTask) -> Result<()> {
    task.namespaces().mount.header.require(task, Caps::SYS_ADMIN)
}

/// Also gives the tree's bottom.
fn new_empty_tree(task: &CurrentTask) -> (TreeId, Location) {
    let mut edit = edit(task);
    let bottom = edit.create(&anonymous::rootfs(), b"rootfs"[..].into(), MountFlags::empty());
    (edit.new_tree(bottom.clone(), task.credentials().namespace.clone(), None), bottom.root())
}

impl MountNamespace {
    /// The initial namespace, which has no mounts until [`mount_at_boot`](super::mount_at_boot).
    pub(crate) fn first(header: Header) -> Arc<Self> {
        Arc::new(Self { header, tree: TreeId::FIRST, _guard: None })
    }

    /// As [`Self::root`], for the task that sets the sandbox up.
    pub(super) fn root_at_boot(&self, task: &CurrentTask) -> Result<Location> {
        self.root(task).or_else(|_| Ok(new_empty_tree(task).1))
    }

    /// The namespace of a container that joins a pod, which is filled as the initial one is.
    pub(crate) fn empty(task: &CurrentTask, header: Header) -> Arc<Self> {
        let (tree, _) = new_empty_tree(task);
        Arc::new(Self { header, tree, _guard: Some(TreeGuard::new(task, tree)) })
    }

    /// A copy, into which the root and working directory of `fs` are moved. Nobody shares `fs`.
    pub(crate) fn copy(
        &self,
        task: &CurrentTask,
        header: Header,
        fs: &FsContext,
    ) -> Result<Arc<Self>> {
        let (owner, mut edit) = (header.owner().ok_or(Errno::EINVAL)?.clone(), edit(task));
        let tree = edit.trees.get(&self.tree).ok_or(Errno::EINVAL)?;
        let (is_less_privileged, mounts) = (tree.owner != owner, tree.root.subtree());
        edit.reserve(mounts.len())?;
        let copy_mode = if is_less_privileged { CopyMode::Slave } else { CopyMode::Peer };
        let copies = edit.copy(&mounts[0].root(), &mounts, copy_mode);
        copies.iter().filter(|_| is_less_privileged).for_each(|copy| copy.lock());
        let tree = edit.new_tree(copies[0].clone(), owner, None);
        fs.relocate(|place| {
            let index = mounts.iter().position(|it| Arc::ptr_eq(it, &place.mount))?;
            Some(Location { mount: copies[index].clone(), dentry: place.dentry.clone() })
        });
        Ok(Arc::new(Self { header, tree, _guard: Some(TreeGuard::new(task, tree)) }))
    }

    /// Moves the root and working directory of `fs` to this namespace's root. Nobody shares `fs`.
    pub(crate) fn enter(&self, task: &CurrentTask, fs: &FsContext) -> Result<()> {
        self.root(task).map(|root| fs.start_at(root))
    }

    /// Whether the root of `task` differs from this namespace's root.
    pub(crate) fn is_chrooted(&self, task: &CurrentTask) -> bool {
        self.root(task) != task.fs().root()
    }

    pub(super) fn root(&self, task: &CurrentTask) -> Result<Location> {
        Ok(edit(task).trees.get(&self.tree).ok_or(Errno::ENOENT)?.root.root().topmost())
    }

    /// Oldest first.
    pub(super) fn mounts(&self, edit: &Edit) -> Vec<Arc<Mount>> {
        let mut mounts = edit.trees.get(&self.tree).map(|it| it.root.subtree()).unwrap_or_default();
        mounts.sort_by_key(|mount| mount.serial);
        mounts
    }

    pub fn monitor(&self, task: &CurrentTask) -> MountMonitor {
        let changes =
            edit(task).trees.get(&self.tree).map(|it| it.changes.clone()).unwrap_or_default();
        MountMonitor { seen: changes.count.load(Ordering::Relaxed).into(), changes }
    }
}

/// Tells of changes to the mounts of a namespace.
#[derive(Persist)]
pub struct MountMonitor {
    changes: Arc<Changes>,
    seen: AtomicU64,
}

impl MountMonitor {
    /// Each change is reported once, as an exceptional condition.
    pub fn readiness(&self) -> Events {
        let count = self.changes.count.load(Ordering::Relaxed);
        let has_changed = self.seen.swap(count, Ordering::Relaxed) != count;
        Events::READABLE | if has_changed { Events::PRI | Events::ERR } else { Events::empty() }
    }

    pub fn watch(&self, watcher: &mut Watcher) {
        watcher.watch(&self.changes.queue);
    }
}
