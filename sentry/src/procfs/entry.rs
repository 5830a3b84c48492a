//! The vocabulary in which the trees are written.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, Fd, Result};

use super::text::Text;
use crate::task::Task;
use crate::vfs::Location;
use crate::{CurrentTask, Kernel};

#[derive(Clone, Copy)]
pub struct Entry {
    pub name: &'static str,
    pub mode: u32,
    pub kind: Kind,
    /// Whether it is only for those who may trace its task.
    pub is_private: bool,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Folder(&'static [Entry], Option<&'static Numbered>),
    File(Render, Option<Store>),
    /// A symlink whose text depends on who reads it.
    Link(fn(&CurrentTask) -> String),
    /// A symlink that leads straight to a file of a task.
    Magic(fn(&Subject) -> Result<Location>),
}

#[derive(Clone, Copy)]
pub enum Render {
    Fixed(&'static str),
    Number(u64),
    Global(fn(&Kernel, &mut Text) -> Result<()>),
    OfTask(fn(&Subject, &mut Text) -> Result<()>),
}

/// Takes the bytes of one `write`.
pub type Store = fn(&Subject, &[u8]) -> Result<()>;

/// The entries of a folder that come and go. Each is named `each.name` and then a number.
pub struct Numbered {
    pub list: fn(&CurrentTask, &Scope) -> Result<Vec<i32>>,
    /// Gives the scope of one of them, if it exists.
    pub find: fn(&CurrentTask, &Scope, i32) -> Option<Scope>,
    pub each: Entry,
}

/// What the numbers in a node's path stand for.
#[derive(Clone, Default)]
pub struct Scope {
    pub task: Option<Weak<Task>>,
    /// Whether it is about the one thread, rather than its process.
    pub is_thread: bool,
    pub fd: Option<Fd>,
    /// The position of `fd` when a file about it was opened. A `read` holds the lock on its own
    /// position, so it cannot ask for another.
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
        Self { name, mode, kind, is_private: false }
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

    pub const fn global(name: &'static str, render: fn(&Kernel, &mut Text) -> Result<()>) -> Self {
        Self::file(name, Render::Global(render))
    }

    pub const fn of_task(
        name: &'static str,
        render: fn(&Subject, &mut Text) -> Result<()>,
    ) -> Self {
        Self::file(name, Render::OfTask(render))
    }

    pub const fn link(name: &'static str, text: fn(&CurrentTask) -> String) -> Self {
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

    pub const fn private(self, mode: u32) -> Self {
        Self { mode, is_private: true, ..self }
    }
}

impl Scope {
    /// Fails with `ESRCH` once the task is gone, even if another has its id by now.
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
    pub fn is_reader(&self) -> bool {
        Arc::ptr_eq(self.task.process(), self.reader.process())
    }

    /// A task that has changed its ids keeps what it learned before from its new user.
    pub fn is_dumpable(&self) -> bool {
        self.task.memory().is_none_or(|memory| memory.is_dumpable.load(Ordering::Relaxed))
    }

    /// Whether the reader may trace it: "Ptrace access mode checking" in ptrace(2).
    pub fn is_open_to_reader(&self) -> bool {
        let who = self.reader.credentials();
        self.is_reader()
            || who.has(Caps::SYS_PTRACE)
            || (who.may_inspect(&self.task.credentials()) && self.is_dumpable())
    }
}
