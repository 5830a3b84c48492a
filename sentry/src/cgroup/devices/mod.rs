//! The device controller: eBPF programs that decide which device nodes a group may make and open.
//!
//! runc and crun start no container without it. It is all of bpf(2) that the Sentry has.

pub(crate) mod code;

use std::sync::{Arc, Weak};

use ravelin_abi::bpf::{self, AttachFlags, DeviceAccess};
use ravelin_abi::fs::{DeviceId, FileType, OpenFlags};
use ravelin_abi::{Errno, Result};

use super::Group;
use crate::CurrentTask;
use crate::limits::{ResourceKind, Share};
use crate::snapshot::Persist;
use crate::vfs::{Anonymous, File, FileOps};

/// The most programs of one group.
const MOST_ATTACHED: usize = 64;

#[derive(Persist)]
pub struct Program {
    pub kind: u32,
    pub id: u32,
    code: Vec<u64>,
    _share: Share,
}

#[derive(Persist)]
pub struct ProgramFile(Arc<Program>);

impl FileOps for ProgramFile {}

/// A group's own programs.
#[derive(Clone, Default, Persist)]
pub(super) struct Attached {
    programs: Vec<Arc<Program>>,
    /// They say what the groups below may do, and are empty if there is no program.
    flags: AttachFlags,
}

/// All programs, for finding one by its id. The root group has this.
#[derive(Default, Persist)]
pub(super) struct Loaded {
    programs: Vec<Weak<Program>>,
    last_id: u32,
}

impl Program {
    /// Runtimes load a program for packets to see whether they can attach any, so that kind loads too.
    pub fn load(task: &CurrentTask, request: bpf::Load) -> Result<Arc<Self>> {
        let (kind, len) = (request.kind, request.len as usize);
        if !matches!(kind, bpf::PROG_TYPE_CGROUP_DEVICE | bpf::PROG_TYPE_CGROUP_SKB) {
            return Err(Errno::EPERM);
        }
        code::check_len(len)?;
        let code = task.read_array(request.instructions.into(), len)?;
        code::check(&code)?;
        let _share = task.quota(ResourceKind::Filters).take(1)?;
        let root = Group::root(task);
        let loaded = &mut root.state.lock().loaded;
        loaded.last_id = loaded.last_id.checked_add(1).ok_or(Errno::ENOSPC)?;
        let program = Arc::new(Self { kind, id: loaded.last_id, code, _share });
        loaded.programs.retain(|it| it.strong_count() > 0);
        loaded.programs.push(Arc::downgrade(&program));
        Ok(program)
    }

    pub fn find(task: &CurrentTask, id: u32) -> Result<Arc<Self>> {
        let all = Group::root(task).state.lock().loaded.programs.clone();
        all.iter().filter_map(Weak::upgrade).find(|it| it.id == id).ok_or(Errno::ENOENT)
    }

    pub fn of(file: &File) -> Result<Arc<Self>> {
        file.downcast::<ProgramFile>().map(|it| it.0.clone()).ok_or(Errno::EINVAL)
    }

    pub fn open(self: Arc<Self>, task: &CurrentTask) -> Arc<File> {
        File::anonymous(task, Anonymous::Other("bpf-prog"), OpenFlags::RDWR, ProgramFile(self))
    }
}

impl Attached {
    fn position(&self, program: &Program) -> Result<usize> {
        self.programs.iter().position(|it| it.id == program.id).ok_or(Errno::ENOENT)
    }
}

impl Group {
    /// The programs of this group and of those above it, from each group that has any.
    fn attachments(self: &Arc<Self>) -> impl Iterator<Item = Attached> {
        let all = self.lineage().map(|it| it.state.lock().attached.clone());
        all.filter(|it| !it.programs.is_empty())
    }

    pub fn attach(
        &self,
        program: Arc<Program>,
        flags: AttachFlags,
        replaced: Option<Arc<Program>>,
    ) -> Result<()> {
        let is_multi = flags.contains(AttachFlags::ALLOW_MULTI);
        let misfit = if is_multi { AttachFlags::ALLOW_OVERRIDE } else { AttachFlags::REPLACE };
        if program.kind != bpf::PROG_TYPE_CGROUP_DEVICE || flags.contains(misfit) {
            return Err(Errno::EINVAL);
        }
        let flags = flags - AttachFlags::REPLACE;
        let above = self.parent.as_ref().and_then(|it| it.attachments().next());
        let own = &mut self.state.lock().attached;
        let is_forbidden = above.is_some_and(|it| it.flags.is_empty());
        if is_forbidden || (!own.programs.is_empty() && own.flags != flags) {
            return Err(Errno::EPERM);
        }
        let place = replaced.map(|it| own.position(&it)).transpose();
        let twin = own.position(&program).ok();
        match place {
            _ if !is_multi => own.programs = vec![program],
            _ if twin.is_some() && Ok(twin) != place => return Err(Errno::EINVAL),
            Err(error) => return Err(error),
            Ok(Some(place)) => own.programs[place] = program,
            Ok(None) if own.programs.len() == MOST_ATTACHED => return Err(Errno::E2BIG),
            Ok(None) => own.programs.push(program),
        }
        own.flags = flags;
        Ok(())
    }

    /// The program need not be named if the group can have only one.
    pub fn detach(&self, program: Option<Arc<Program>>) -> Result<()> {
        let own = &mut self.state.lock().attached;
        let place = match own.flags.contains(AttachFlags::ALLOW_MULTI) {
            true => own.position(&*program.ok_or(Errno::EINVAL)?)?,
            false if own.programs.is_empty() => return Err(Errno::ENOENT),
            false => 0,
        };
        own.programs.remove(place);
        if own.programs.is_empty() {
            own.flags = AttachFlags::empty();
        }
        Ok(())
    }

    pub fn own_programs(&self) -> (Vec<Arc<Program>>, AttachFlags) {
        let Attached { programs, flags } = self.state.lock().attached.clone();
        (programs, flags)
    }

    /// The nearest programs, and those further up that allow no override.
    pub fn effective_programs(self: &Arc<Self>) -> Vec<Arc<Program>> {
        let applies = |(index, it): &(usize, Attached)| {
            *index == 0 || it.flags.contains(AttachFlags::ALLOW_MULTI)
        };
        self.attachments().enumerate().filter(applies).flat_map(|it| it.1.programs).collect()
    }
}

/// Fails unless every program of the caller's group allows this use of a device node.
pub(crate) fn check_device(
    task: &CurrentTask,
    kind: FileType,
    device: DeviceId,
    access: DeviceAccess,
) -> Result<()> {
    const BLOCK: u32 = 1;
    const CHAR: u32 = 2;
    let kind = if kind == FileType::BlockDevice { BLOCK } else { CHAR };
    let request = [access.bits() << 16 | kind, device.major, device.minor];
    let programs = Group::of(task, task.process()).effective_programs();
    programs.iter().all(|it| code::allows(&it.code, request)).then_some(()).ok_or(Errno::EPERM)
}
