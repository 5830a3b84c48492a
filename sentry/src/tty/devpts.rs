//! The table of terminals, and `/dev/pts`, which shows it.

use std::sync::{Arc, OnceLock, Weak};

use ravelin_abi::fs::{AtFlags, DeviceId, FileType, Mode, OpenFlags};
use ravelin_abi::tty::Termios;
use ravelin_abi::{Errno, Gid, Result, Uid, raw};

use super::{PTMX, SLAVE_MAJOR, Terminal};
use crate::CurrentTask;
use crate::sync::{Mutex, rank};
use crate::vfs::{self, Attributes, Bare, DirEntry, File, FileSystem, Inode, InodeOps, Path};

/// Linux's `kernel.pty.max`.
const MAX_TERMINALS: usize = 4096;
/// The group that distributions name `tty`.
const TTY_GROUP: Gid = Gid(5);

const ROOT_NUMBER: u64 = 1;
const PTMX_NUMBER: u64 = 2;
const FIRST_SLAVE_NUMBER: u64 = 3;

#[derive(Default)]
pub struct Terminals {
    fs: OnceLock<Arc<FileSystem>>,
    /// By index. An index is free once its terminal is gone.
    all: Mutex<Vec<Weak<Terminal>>, { rank::NAMES }>,
}

impl Terminals {
    /// Makes a terminal whose slave belongs to `task`.
    pub(super) fn create(&self, task: &CurrentTask, settings: Termios) -> Result<Arc<Terminal>> {
        let mut all = self.all.lock();
        let index = all.iter().position(|it| it.strong_count() == 0).unwrap_or(all.len());
        if index == MAX_TERMINALS {
            return Err(Errno::ENOSPC);
        }
        let device = DeviceId::new(SLAVE_MAJOR, index as u32);
        let attributes = attributes(task, 0o620, task.credentials().uid.fs, TTY_GROUP, device);
        let number = FIRST_SLAVE_NUMBER + index as u64;
        let node = Inode::new(self.fs(task), number, FileType::CharDevice, Bare::new(attributes));
        let terminal = Arc::new(Terminal::new(index as u32, node, settings));
        terminal.node.attach(|| Arc::new(Arc::downgrade(&terminal)))?;
        match all.get_mut(index) {
            Some(free) => *free = Arc::downgrade(&terminal),
            None => all.push(Arc::downgrade(&terminal)),
        }
        Ok(terminal)
    }

    fn fs(&self, task: &CurrentTask) -> &Arc<FileSystem> {
        let vfs = task.kernel().vfs();
        self.fs.get_or_init(|| vfs.new_file_system("devpts", raw::DEVPTS_SUPER_MAGIC))
    }

    /// The terminal with this index, unless its master has gone.
    fn get(&self, index: usize) -> Option<Arc<Terminal>> {
        let terminal = self.all.lock().get(index)?.upgrade()?;
        let is_live = !terminal.state.lock().hung_up;
        is_live.then_some(terminal)
    }
}

impl Terminal {
    /// The terminal whose slave is `node`.
    pub(super) fn behind(node: &Inode) -> Option<Arc<Self>> {
        node.attached::<Weak<Self>>()?.upgrade()
    }

    /// Opens the slave under its name, whatever its permissions are.
    pub(super) fn open_peer(&self, task: &CurrentTask, flags: OpenFlags) -> Result<Arc<File>> {
        let path = format!("/dev/pts/{}", self.index);
        match vfs::resolve(task, Path::new(path.as_bytes()), AtFlags::empty()) {
            Ok(place) if Arc::ptr_eq(place.inode(), &self.node) => {
                vfs::open_unchecked(task, place, flags)
            }
            _ => Err(Errno::ENODEV),
        }
    }
}

/// The root of the file system for `/dev/pts`.
pub fn devpts(task: &CurrentTask) -> Arc<Inode> {
    let fs = task.kernel().devices().terminals().fs(task);
    let of_root = |mode, device| attributes(task, mode, Uid::ROOT, Gid::ROOT, device);
    let root = Root {
        attributes: Attributes { links: 2, ..of_root(0o755, DeviceId::default()) },
        ptmx: Inode::new(fs, PTMX_NUMBER, FileType::CharDevice, Bare::new(of_root(0o666, PTMX))),
    };
    Inode::new(fs, ROOT_NUMBER, FileType::Directory, root)
}

fn attributes(task: &CurrentTask, mode: u32, uid: Uid, gid: Gid, device: DeviceId) -> Attributes {
    let now = task.kernel().clocks().realtime();
    Attributes { device, ..Attributes::new(Mode::new(mode), uid, gid, now) }
}

struct Root {
    attributes: Attributes,
    ptmx: Arc<Inode>,
}

impl InodeOps for Root {
    fn attributes(&self, _task: &CurrentTask) -> Result<Attributes> {
        Ok(self.attributes)
    }

    fn lookup(&self, task: &CurrentTask, _this: &Arc<Inode>, name: &[u8]) -> Result<Arc<Inode>> {
        if name == b"ptmx" {
            return Ok(self.ptmx.clone());
        }
        let index = str::from_utf8(name).ok().and_then(|name| name.parse::<usize>().ok());
        let index = index.filter(|index| index.to_string().as_bytes() == name);
        let terminal = index.and_then(|index| task.kernel().devices().terminals().get(index));
        Ok(terminal.ok_or(Errno::ENOENT)?.node.clone())
    }

    fn list(&self, task: &CurrentTask) -> Result<Vec<DirEntry>> {
        let terminals = task.kernel().devices().terminals();
        let count = terminals.all.lock().len();
        let entry = |name: &str, node: &Inode| DirEntry {
            name: name.as_bytes().into(),
            number: node.number(),
            kind: node.kind(),
        };
        let slaves = (0..count).filter_map(|index| terminals.get(index));
        let slaves = slaves.map(|terminal| entry(&terminal.index.to_string(), &terminal.node));
        Ok(slaves.chain([entry("ptmx", &self.ptmx)]).collect())
    }
}
