//! Control groups, in the unified hierarchy: cgroups(7).
//!
//! The root is the whole sandbox, and shows the sandbox's own limits. Below it, groups gather
//! processes so that they can be listed, awaited and killed, and have limits on tasks and devices.
//! A process names its group, and a group knows no members. Membership changes only with the tree of
//! tasks locked for writing, so neither a fork nor a move can get past a removal, a kill or a limit.

mod devices;
mod file;
mod node;
mod pids;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ravelin_abi::fs::Mode;
use ravelin_abi::signal::{SigInfo, Signal};
use ravelin_abi::{Errno, Gid, Result, Uid};

pub use self::devices::Program;
#[cfg(any(test, fuzzing))]
pub(crate) use self::devices::code as device_code;
pub(crate) use self::devices::{ProgramFile, check_device};
use self::file::Control;
pub(crate) use self::file::OpenFile;
pub(crate) use self::node::{Node, mount, target_of_clone};
pub(crate) use self::pids::check_new_task;
use crate::CurrentTask;
use crate::limits::{ResourceKind, Share};
use crate::namespace::Header;
use crate::snapshot::Persist;
use crate::sync::{Mutex, rank};
use crate::task::{Process, Selector, Tree};
use crate::vfs::{Attributes, Name, NewFile};
use crate::wait::WaitQueue;

/// How deep groups nest, whatever `cgroup.max.depth` says.
const MOST_LEVELS: usize = 128;

#[derive(Persist)]
pub struct Group {
    number: u64,
    parent: Option<Arc<Group>>,
    name: Name,
    state: Mutex<State, { rank::CGROUP }>,
    /// Counted in the root only.
    last_number: AtomicU64,
    /// Notified when a process may have come or gone, here or below.
    changed: WaitQueue,
    _share: Option<Share>,
}

#[derive(Default, Persist)]
struct State {
    children: BTreeMap<Name, Arc<Group>>,
    /// How many groups are below, at any depth.
    descendants: u64,
    most_descendants: Option<u64>,
    most_depth: Option<u64>,
    is_removed: bool,
    /// Whether the children have the `pids` controller.
    delegates_pids: bool,
    pids: pids::Limit,
    attached: devices::Attached,
    loaded: devices::Loaded,
    /// Those of the folder. Its files start with the same owners and times.
    attributes: Attributes,
    /// What `chown` and `chmod` have made of the files.
    files: BTreeMap<Control, Attributes>,
}

/// A view in which some group is the root.
#[derive(Persist)]
pub struct CgroupNamespace {
    pub header: Header,
    root: Arc<Group>,
}

impl CgroupNamespace {
    pub(crate) fn first(header: Header) -> Arc<Self> {
        let attributes =
            Attributes::new(Mode::new(0o755), Uid::ROOT, Gid::ROOT, Default::default());
        Arc::new(Self { header, root: Group::new(0, None, b"", attributes, None) })
    }

    /// A namespace whose root is the present group of `task`.
    pub(crate) fn new(task: &CurrentTask, header: Header) -> Arc<Self> {
        Arc::new(Self { header, root: Group::of(task, task.process()) })
    }
}

impl Group {
    fn new(
        number: u64,
        parent: Option<Arc<Self>>,
        name: &[u8],
        attributes: Attributes,
        _share: Option<Share>,
    ) -> Arc<Self> {
        let (state, (last_number, changed)) =
            (Mutex::new(State { attributes, ..State::default() }), Default::default());
        Arc::new(Self { number, parent, name: name.into(), state, last_number, changed, _share })
    }

    fn root(task: &CurrentTask) -> Arc<Self> {
        task.kernel().namespaces().cgroup.root.clone()
    }

    fn of(task: &CurrentTask, process: &Process) -> Arc<Self> {
        process.cgroup.lock().clone().unwrap_or_else(|| Self::root(task))
    }

    /// This group, and those above it.
    fn lineage(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::successors(Some(self), |it| it.parent.as_ref())
    }

    fn is_within(self: &Arc<Self>, other: &Arc<Self>) -> bool {
        self.lineage().any(|it| Arc::ptr_eq(it, other))
    }

    fn common_ancestor<'a>(self: &'a Arc<Self>, other: &Arc<Self>) -> &'a Arc<Self> {
        self.lineage().find(|it| other.is_within(it)).unwrap_or(self)
    }

    /// The living processes in this group, and with `is_deep` also those below.
    fn members<'a>(
        self: &'a Arc<Self>,
        task: &'a CurrentTask,
        tree: &'a Tree,
        is_deep: bool,
    ) -> impl Iterator<Item = &'a Arc<Process>> {
        tree.select(Selector::Any).filter(move |process| {
            let group = Self::of(task, process);
            process.exit_status().is_none()
                && (Arc::ptr_eq(&group, self) || (is_deep && group.is_within(self)))
        })
    }

    fn is_populated(self: &Arc<Self>, task: &CurrentTask) -> bool {
        self.members(task, &task.kernel().tasks().read(), true).next().is_some()
    }

    pub(crate) fn announce_change(self: &Arc<Self>) {
        self.lineage().for_each(|it| it.changed.notify_all());
    }

    /// The tree of tasks must be locked, for the answer to last.
    fn check_present(&self) -> Result<()> {
        if self.state.lock().is_removed { Err(Errno::ENODEV) } else { Ok(()) }
    }

    fn add_child(
        self: &Arc<Self>,
        task: &CurrentTask,
        name: &[u8],
        new: &NewFile,
    ) -> Result<Arc<Self>> {
        if name.contains(&b'\n') {
            return Err(Errno::EINVAL);
        }
        let share = task.quota(ResourceKind::Cgroups).take(1)?;
        let _tree = task.kernel().tasks().write();
        self.check_present()?;
        let is_full = |(above, group): (usize, &Arc<Self>)| {
            let state = group.state.lock();
            above >= MOST_LEVELS
                || state.most_depth.is_some_and(|most| above as u64 >= most)
                || state.most_descendants.is_some_and(|most| state.descendants >= most)
        };
        if self.state.lock().children.contains_key(name) {
            return Err(Errno::EEXIST);
        } else if self.lineage().enumerate().any(is_full) {
            return Err(Errno::EAGAIN);
        }
        let number = Self::root(task).last_number.fetch_add(1, Relaxed) + 1;
        let attributes =
            Attributes::new(new.mode, new.uid, new.gid, task.kernel().clocks().realtime());
        let child = Self::new(number, Some(self.clone()), name, attributes, Some(share));
        self.state.lock().children.insert(child.name.clone(), child.clone());
        self.lineage().for_each(|it| it.state.lock().descendants += 1);
        Ok(child)
    }

    fn remove(self: &Arc<Self>, task: &CurrentTask) -> Result<()> {
        let (parent, tree) =
            (self.parent.as_ref().ok_or(Errno::EBUSY)?, task.kernel().tasks().write());
        self.check_present()?;
        if self.members(task, &tree, false).next().is_some()
            || !self.state.lock().children.is_empty()
        {
            return Err(Errno::EBUSY);
        }
        self.state.lock().is_removed = true;
        let _this = parent.state.lock().children.remove(&self.name);
        for group in parent.lineage() {
            let mut state = group.state.lock();
            state.descendants = state.descendants.saturating_sub(1);
        }
        drop(tree);
        self.changed.notify_all();
        Ok(())
    }

    fn admit(self: &Arc<Self>, task: &CurrentTask, process: &Process) -> Result<()> {
        let tree = task.kernel().tasks().write();
        self.check_present()?;
        let old =
            process.exit_status().is_none().then(|| process.cgroup.lock().replace(self.clone()));
        drop(tree);
        old.flatten().iter().chain([self]).for_each(Self::announce_change);
        Ok(())
    }

    fn kill(self: &Arc<Self>, task: &CurrentTask) {
        let tree = task.kernel().tasks().write();
        for process in self.members(task, &tree, true) {
            let _ = tree.send(process, None, SigInfo::kernel(Signal::SIGKILL));
        }
        tree.note_broadcast();
    }
}

/// The line of `/proc/PID/cgroup`, as `reader` sees it from the root of its namespace.
pub(crate) fn describe(reader: &CurrentTask, process: &Process) -> Vec<u8> {
    let (group, root) = (Group::of(reader, process), reader.namespaces().cgroup.root.clone());
    let top = group.common_ancestor(&root);
    let is_below_top = |it: &&Arc<Group>| !Arc::ptr_eq(it, top);
    let mut names = Vec::from_iter(group.lineage().take_while(is_below_top).map(|it| &*it.name));
    names.extend(root.lineage().take_while(is_below_top).map(|_| &b".."[..]));
    names.reverse();
    let suffix: &[u8] = if group.check_present().is_ok() { b"" } else { b" (deleted)" };
    [b"0::/", &names.join(&b'/')[..], suffix].concat()
}
