//! The types from which the trees of `/proc` and `/sys` are built.

use std::sync::{Arc, Weak};

use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, Fd, GuestAddr, Result, Uid};

use super::text::Text;
use crate::namespace::{PidNamespace, View};
use crate::net::NetworkNamespace;
use crate::snapshot::Persist;
use crate::task::{Credentials, Task};
use crate::vfs::{Location, Opened};
use crate::{CurrentTask, Kernel};

#[derive(Clone, Copy)]
pub struct Entry {
    pub name: &'static str,
    pub mode: u32,
    pub kind: Kind,
    /// Whether only a task that may trace the entry's task can use it.
    pub is_private: bool,
    /// The owner that a reader sees, for an entry outside the folders of tasks.
    pub owner: fn(&CurrentTask) -> Uid,
    /// Whether polling the file reports changes to its task's mounts.
    pub follows_mounts: bool,
    /// Whether `lseek` knows where the file ends, or each file below the folder. On Linux, most files
    /// of `/proc` are sequences of records, which have no end to seek to.
    pub is_plain: bool,
    pub ioctl: Ioctl,
    /// What the entries of a [`Numbered`] are called, if not by their numbers.
    pub names: Option<Names>,
    /// What following the link takes, besides `CAP_SYS_ADMIN`, which always does.
    pub follow_needs: Caps,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Folder(&'static [Entry], Option<&'static Numbered>),
    File(Render, Option<Store>),
    /// A file that is not rendered, but opened by this function.
    Special(Open),
    /// A symlink whose text depends on who reads it.
    Link(LinkText),
    /// A symlink that leads straight to a file of a task.
    Magic(fn(&Subject) -> Result<Location>),
}

#[derive(Clone, Copy)]
pub enum Render {
    Fixed(&'static str),
    Number(u64),
    Global(fn(&Kernel, &mut Text)),
    /// About the reader's container, or else the sandbox.
    OfReader(fn(&CurrentTask, &mut Text)),
    OfTask(RenderTask),
}

pub type RenderTask = fn(&Subject, &mut Text) -> Result<()>;

pub type Open = fn(&Subject) -> Opened;

pub type LinkText = fn(&CurrentTask, &Scope) -> Result<String>;

pub type Ioctl = fn(&Subject, u32, GuestAddr) -> Result<u64>;

pub type Names = fn(&Scope) -> Result<Vec<(i32, String)>>;

/// Takes the bytes of one `write`.
pub type Store = fn(&Subject, &[u8]) -> Result<()>;

/// The entries of a folder that come and go. Each is named `each.name` and then a number.
pub struct Numbered {
    pub list: fn(&CurrentTask, &Scope) -> Result<Vec<i32>>,
    /// Gives the scope of the entry with a number, if the entry exists.
    pub find: fn(&CurrentTask, &Scope, i32) -> Option<Scope>,
    pub each: Entry,
}

/// What the numbers in a node's path stand for.
#[derive(Clone, Persist)]
pub struct Scope {
    /// The pid namespace of the task that mounted the file system.
    pub pids: Arc<PidNamespace>,
    /// Its network namespace, which `/sys` describes.
    pub network: Arc<NetworkNamespace>,
    /// Who opened the file, or mounted the file system.
    pub opener: Arc<Credentials>,
    pub hiding: Arc<super::hiding::Hiding>,
    pub task: Option<Weak<Task>>,
    /// Whether the node describes one thread, rather than its process.
    pub is_thread: bool,
    pub fd: Option<Fd>,
    pub cpu: usize,
    /// Which of that processor's caches.
    pub cache: usize,
    /// The index of a network interface.
    pub interface: u32,
    /// Which entry of `map_files`.
    pub mapping: i32,
    /// The position of `fd` when its `fdinfo` file was opened. A `read` holds the lock on its own
    /// file's position, so it cannot take another's.
    pub position: u64,
}

/// The task that a file is about, and the one that asks.
pub struct Subject<'a> {
    pub reader: &'a CurrentTask,
    pub task: Arc<Task>,
    pub scope: &'a Scope,
}

impl Entry {
    const fn new(name: &'static str, mode: u32, kind: Kind) -> Self {
        Self {
            name,
            mode,
            kind,
            is_private: false,
            follows_mounts: false,
            is_plain: false,
            names: None,
            follow_needs: Caps::empty(),
            owner: |_| Uid::ROOT,
            ioctl: |_, _, _| Err(Errno::ENOTTY),
        }
    }

    const fn file(name: &'static str, render: Render) -> Self {
        Self::new(name, 0o444, Kind::File(render, None))
    }

    pub const fn folder(name: &'static str, entries: &'static [Self]) -> Self {
        Self::new(name, 0o555, Kind::Folder(entries, None))
    }

    pub const fn fixed(name: &'static str, text: &'static str) -> Self {
        Self::file(name, Render::Fixed(text))
    }

    pub const fn number(name: &'static str, value: u64) -> Self {
        Self::file(name, Render::Number(value))
    }

    pub const fn global(name: &'static str, render: fn(&Kernel, &mut Text)) -> Self {
        Self::file(name, Render::Global(render))
    }

    pub const fn of_reader(name: &'static str, render: fn(&CurrentTask, &mut Text)) -> Self {
        Self::file(name, Render::OfReader(render))
    }

    pub const fn of_task(name: &'static str, render: RenderTask) -> Self {
        Self::file(name, Render::OfTask(render))
    }

    pub const fn link(name: &'static str, text: LinkText) -> Self {
        Self::new(name, 0o777, Kind::Link(text))
    }

    pub const fn magic(name: &'static str, target: fn(&Subject) -> Result<Location>) -> Self {
        Self::new(name, 0o777, Kind::Magic(target)).private(0o777)
    }

    /// A folder with these entries too.
    pub const fn and(self, numbered: &'static Numbered) -> Self {
        let Kind::Folder(entries, _) = self.kind else { panic!("not a folder") };
        Self { kind: Kind::Folder(entries, Some(numbered)), ..self }
    }

    /// A file that its owner can write too.
    pub const fn writable(self, store: Store) -> Self {
        let Kind::File(render, _) = self.kind else { panic!("not a file") };
        Self { mode: 0o644, kind: Kind::File(render, Some(store)), ..self }
    }

    pub const fn special(name: &'static str, open: Open) -> Self {
        Self::new(name, 0o444, Kind::Special(open))
    }

    pub const fn with_ioctl(self, ioctl: Ioctl) -> Self {
        Self { ioctl, ..self }
    }

    pub const fn named(self, names: Names) -> Self {
        Self { names: Some(names), ..self }
    }

    pub const fn followed_with(self, follow_needs: Caps) -> Self {
        Self { follow_needs, ..self }
    }

    pub const fn owned_by(self, owner: fn(&CurrentTask) -> Uid) -> Self {
        Self { owner, ..self }
    }

    pub const fn following_mounts(self) -> Self {
        Self { follows_mounts: true, ..self }
    }

    pub const fn plain(self) -> Self {
        Self { is_plain: true, ..self }
    }

    pub const fn private(self, mode: u32) -> Self {
        Self { mode, is_private: true, ..self }
    }
}

impl Scope {
    pub fn root(mounter: &CurrentTask) -> Self {
        let (pids, opener, task, fd) = (mounter.view().pids, mounter.credentials(), None, None);
        let network = mounter.network();
        Self {
            pids,
            network,
            opener,
            hiding: Arc::default(),
            task,
            is_thread: false,
            fd,
            cpu: 0,
            cache: 0,
            interface: 0,
            mapping: 0,
            position: 0,
        }
    }

    /// How ids are shown in a file.
    pub fn view(&self) -> View {
        View { pids: self.pids.clone(), users: self.opener.namespace.clone() }
    }

    /// Fails with `ESRCH` once the task is gone, even if its id has been reused.
    pub fn subject<'a>(&'a self, reader: &'a CurrentTask) -> Result<Subject<'a>> {
        let task = self.task.as_ref().and_then(Weak::upgrade).ok_or(Errno::ESRCH)?;
        let listed = reader.kernel().tasks().task(task.tid());
        match listed.is_some_and(|listed| Arc::ptr_eq(&listed, &task)) {
            true => Ok(Subject { reader, task, scope: self }),
            false => Err(Errno::ESRCH),
        }
    }
}

impl Subject<'_> {
    /// The network namespace of the task, which it leaves when it exits.
    pub fn network(&self) -> Result<Arc<NetworkNamespace>> {
        Ok(self.task.namespaces().ok_or(Errno::ENOENT)?.network.clone())
    }

    pub fn is_reader(&self) -> bool {
        Arc::ptr_eq(self.task.process(), self.reader.process())
    }
}
