//! Serves a tree of entries to the VFS. An inode is made for each lookup.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use ravelin_abi::fs::{FileType, Mode, OpenFlags};
use ravelin_abi::poll::Events;
use ravelin_abi::process::Caps;
use ravelin_abi::time::Timespec;
use ravelin_abi::{Errno, Gid, GuestAddr, Result, Uid};

use super::descriptors;
use super::entry::{Entry, Kind, Numbered, Render, Scope, Subject};
use super::text::Text;
use crate::CurrentTask;
use crate::snapshot::Persist;
use crate::task::Task;
use crate::vfs::{
    Attributes, DirEntry, File, FileOps, FileSystem, Inode, InodeOps, Link, MountMonitor, Opened,
    Rendering, Shape,
};
use crate::wait::Watcher;

const ROOT_NUMBER: u64 = 1;

#[derive(Clone, Persist)]
pub(crate) struct Node {
    entry: &'static Entry,
    scope: Scope,
    number: u64,
    /// [`Entry::is_plain`], of this entry or one above it.
    is_plain: bool,
}

pub fn root(task: &CurrentTask, fs: &Arc<FileSystem>, entry: &'static Entry) -> Arc<Inode> {
    Node::root(task, entry).into_inode(fs)
}

/// Writes to the file at `path` below `root`.
pub fn store(task: &CurrentTask, root: &'static Entry, path: &str, value: &[u8]) -> Result<()> {
    let mut node = Node::root(task, root);
    for name in path.split('/') {
        (node.entry, node.scope) = node.child(task, name).ok_or(Errno::ENOENT)?;
    }
    let Kind::File(_, Some(store)) = node.entry.kind else { return Err(Errno::EACCES) };
    store(&Subject { reader: task, task: task.task().clone(), scope: &node.scope }, value)
}

/// The process whose folder `file` is, if it is such a folder.
pub fn process_of(reader: &CurrentTask, file: &File) -> Option<Result<Arc<Task>>> {
    let node = file.inode().downcast::<Node>()?;
    let is_process = node.scope.task.is_some() && node.child(reader, "task").is_some();
    is_process.then(|| Ok(node.scope.subject(reader)?.task))
}

impl Node {
    pub(super) fn root(task: &CurrentTask, entry: &'static Entry) -> Self {
        Self { entry, scope: Scope::root(task), number: ROOT_NUMBER, is_plain: entry.is_plain }
    }

    fn into_inode(self, fs: &Arc<FileSystem>) -> Arc<Inode> {
        Inode::new(fs, self.number, file_type(self.entry), self)
    }

    /// A hash of the path, so that it is the same at each lookup.
    fn number_of(&self, name: &[u8]) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one((self.number, name)) >> 16 | 2
    }

    /// Fails if the task is gone, or keeps this entry from the reader.
    fn check(&self, reader: &CurrentTask) -> Result<()> {
        if self.scope.task.is_none() {
            return Ok(());
        }
        let subject = self.scope.subject(reader)?;
        self.scope.hiding.check(reader, &subject.task)?;
        let is_allowed = !self.entry.is_private || reader.may_inspect(&subject.task);
        if is_allowed { Ok(()) } else { Err(Errno::EACCES) }
    }

    /// As `check`, for path walks, where Linux gives `ENOENT` for a task that is gone.
    fn check_name(&self, reader: &CurrentTask) -> Result<()> {
        self.check(reader)
            .map_err(|errno| if errno == Errno::ESRCH { Errno::ENOENT } else { errno })
    }

    fn children(&self) -> (&'static [Entry], Option<&'static Numbered>) {
        match self.entry.kind {
            Kind::Folder(entries, numbered) => (entries, numbered),
            _ => (&[], None),
        }
    }

    fn child(&self, reader: &CurrentTask, name: &str) -> Option<(&'static Entry, Scope)> {
        let (entries, numbered) = self.children();
        if let Some(entry) = entries.iter().find(|entry| entry.name == name) {
            return Some((entry, self.scope.clone()));
        }
        let Numbered { find, each, .. } = numbered?;
        if let Some(names) = each.names {
            let (number, _) = names(&self.scope).ok()?.into_iter().find(|(_, it)| it == name)?;
            return Some((each, find(reader, &self.scope, number)?));
        }
        let digits = name.strip_prefix(each.name)?;
        let is_plain = digits == "0" || digits.starts_with(|it| ('1'..='9').contains(&it));
        let number = digits.parse().ok().filter(|_| is_plain)?;
        Some((each, find(reader, &self.scope, number)?))
    }

    fn owner(&self, reader: &CurrentTask) -> (Uid, Gid) {
        let Ok(subject) = self.scope.subject(reader) else {
            return ((self.entry.owner)(reader), Gid::ROOT);
        };
        let is_folder = file_type(self.entry) == FileType::Directory;
        // Anyone may learn a process's owner, and a process may always list its own descriptors.
        let is_listable = is_folder && (!self.entry.is_private || subject.is_reader());
        if subject.task.is_dumpable() || is_listable {
            let who = subject.task.credentials();
            return (who.uid.effective, who.gid.effective);
        }
        let view = subject.task.view();
        (view.resolve(Uid::ROOT).unwrap_or_default(), view.resolve(Gid::ROOT).unwrap_or_default())
    }
}

impl InodeOps for Node {
    fn attributes(&self, task: &CurrentTask) -> Result<Attributes> {
        let mode = match self.entry.kind {
            Kind::Magic(_) => descriptors::link_mode(task, &self.scope),
            _ => None,
        };
        let (uid, gid) = self.owner(task);
        let booted = Timespec { sec: super::machine::boot_time(task), nsec: 0 };
        let (entries, numbered) = self.children();
        let folders = entries.iter().filter(|it| file_type(it) == FileType::Directory).count();
        // Programs count a process's threads by the links of its `task` folder.
        let more = numbered
            .filter(|it| file_type(&it.each) == FileType::Directory)
            .map_or(0, |it| (it.list)(task, &self.scope).map_or(0, |numbers| numbers.len()));
        let is_folder = file_type(self.entry) == FileType::Directory;
        Ok(Attributes {
            links: if is_folder { (2 + folders + more) as u32 } else { 1 },
            ..Attributes::new(Mode::new(mode.unwrap_or(self.entry.mode)), uid, gid, booted)
        })
    }

    fn options(&self) -> Vec<String> {
        self.scope.hiding.options()
    }

    fn reconfigure(&self, _: &CurrentTask, options: &crate::fs::Options) -> Result<()> {
        self.scope.hiding.configure(options);
        Ok(())
    }

    fn is_always_empty(&self) -> bool {
        matches!(self.entry.kind, Kind::Folder([], None))
    }

    fn open(&self, task: &CurrentTask, _: &Arc<Inode>, flags: OpenFlags) -> Opened {
        self.check(task)?;
        let store = match self.entry.kind {
            Kind::File(_, store) => store,
            Kind::Special(open) => return open(&self.scope.subject(task)?),
            _ => return Err(Errno::ENXIO),
        };
        if flags.can_write() && store.is_none() {
            return Err(Errno::EACCES);
        }
        let mut node = self.clone();
        node.scope.opener = task.credentials();
        node.scope.position = descriptors::position(task, &node.scope).unwrap_or(0);
        let subject = self.entry.follows_mounts.then(|| self.scope.subject(task)).transpose()?;
        let mounts = subject.as_ref().and_then(super::mounts::monitor);
        Ok(Box::new(Rendered { node, mounts, text: Rendering::default() }))
    }

    fn read_link(&self, task: &CurrentTask) -> Result<Link> {
        self.check_name(task)?;
        match self.entry.kind {
            Kind::Link(text) => Ok(Link::Path(text(task, &self.scope)?.as_bytes().into())),
            Kind::Magic(target) => target(&self.scope.subject(task)?).map(Link::Magic),
            _ => Err(Errno::EINVAL),
        }
    }

    fn check_follow(&self, task: &CurrentTask) -> Result<()> {
        match (self.entry.follow_needs, task.credentials()) {
            (needs, who) if needs.is_empty() || who.has(needs) => Ok(()),
            (_, who) => who.require(Caps::SYS_ADMIN),
        }
    }

    fn lookup(&self, task: &CurrentTask, this: &Arc<Inode>, name: &[u8]) -> Result<Arc<Inode>> {
        self.check_name(task)?;
        let found = str::from_utf8(name).ok().and_then(|name| self.child(task, name));
        let (entry, scope) = found.ok_or(Errno::ENOENT)?;
        let is_plain = self.is_plain || entry.is_plain;
        Ok(Self { entry, scope, number: self.number_of(name), is_plain }.into_inode(this.fs()))
    }

    fn list(&self, task: &CurrentTask) -> Result<Vec<DirEntry>> {
        self.check_name(task)?;
        let describe = |entry: &Entry, name: &str| DirEntry {
            name: name.as_bytes().into(),
            number: self.number_of(name.as_bytes()),
            kind: file_type(entry),
        };
        let (entries, numbered) = self.children();
        let mut listed: Vec<_> = entries.iter().map(|entry| describe(entry, entry.name)).collect();
        if let Some((each, names)) = numbered.and_then(|it| Some((&it.each, it.each.names?))) {
            listed.extend(names(&self.scope)?.iter().map(|(_, name)| describe(each, name)));
        } else if let Some(Numbered { list, each, .. }) = numbered {
            let numbers = list(task, &self.scope)?.into_iter();
            listed.extend(numbers.map(|number| describe(each, &format!("{}{number}", each.name))));
        }
        Ok(listed)
    }
}

fn file_type(entry: &Entry) -> FileType {
    match entry.kind {
        Kind::Folder(..) => FileType::Directory,
        Kind::File(..) | Kind::Special(_) => FileType::Regular,
        Kind::Link(_) | Kind::Magic(_) => FileType::Symlink,
    }
}

/// An open file. It is rendered whenever it is read from its start, so its parts agree.
#[derive(Persist)]
pub(crate) struct Rendered {
    node: Node,
    mounts: Option<MountMonitor>,
    text: Rendering,
}

impl Rendered {
    /// A file outside the folders of tasks describes its reader.
    fn subject<'a>(&'a self, reader: &'a CurrentTask) -> Result<Subject<'a>> {
        match &self.node.scope {
            scope if scope.task.is_some() => scope.subject(reader),
            scope => Ok(Subject { reader, task: reader.task().clone(), scope }),
        }
    }

    fn render(&self, reader: &CurrentTask) -> Result<Text> {
        // The task may have run a set-uid program since the file was opened.
        self.node.check(reader)?;
        let mut out = Text::default();
        let Kind::File(render, _) = self.node.entry.kind else { return Err(Errno::EINVAL) };
        match render {
            Render::Fixed(text) => out.push(text.as_bytes()),
            Render::Number(value) => writeln!(out, "{value}"),
            Render::Global(render) => render(reader.kernel(), &mut out),
            Render::OfTask(render) => render(&self.subject(reader)?, &mut out)?,
        }
        Ok(out)
    }
}

impl FileOps for Rendered {
    fn shape(&self) -> Shape {
        Shape::Seekable
    }

    fn has_end(&self) -> bool {
        self.node.is_plain
    }

    fn can_be_polled(&self) -> bool {
        self.mounts.is_some()
    }

    fn readiness(&self, _: &CurrentTask) -> Events {
        self.mounts.as_ref().map_or(Events::READABLE | Events::WRITABLE, MountMonitor::readiness)
    }

    fn watch(&self, _: &CurrentTask, watcher: &mut Watcher) {
        self.mounts.iter().for_each(|it| it.watch(watcher));
    }

    fn read(&self, task: &CurrentTask, _: &File, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        self.text.read(task, offset, buffer, || self.render(task).map(Text::into_bytes))
    }

    fn ioctl(&self, task: &CurrentTask, _: &File, request: u32, arg: GuestAddr) -> Result<u64> {
        self.node.check(task)?;
        (self.node.entry.ioctl)(&self.subject(task)?, request, arg)
    }

    fn write(&self, task: &CurrentTask, _: &File, _offset: u64, bytes: &[u8]) -> Result<usize> {
        let Kind::File(_, Some(store)) = self.node.entry.kind else { return Err(Errno::EINVAL) };
        store(&self.subject(task)?, bytes).map(|()| bytes.len())
    }
}
