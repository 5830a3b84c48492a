//! System V shared memory.

use ravelin_abi::ipc::*;
use ravelin_sentry::mm::Segments;

use crate::prelude::*;

flag_args! {
    retained AttachFlags;
}

pub fn shmget(task: &CurrentTask, key: i32, size: u64, flags: u32) -> Result<u64> {
    task.kernel().segments().get(task, key, size, flags).map(|id| id as u64)
}

pub fn shmat(task: &CurrentTask, id: i32, at: GuestAddr, flags: AttachFlags) -> Result<GuestAddr> {
    task.attach(id, at, flags)
}

pub fn shmdt(task: &CurrentTask, at: GuestAddr) -> Result<()> {
    task.detach(at)
}

pub fn shmctl(task: &CurrentTask, id: i32, command: u32, buffer: GuestAddr) -> Result<u64> {
    let (kernel, segments) = (task.kernel(), task.kernel().segments());
    let find = || segments.find(kernel, id);
    match command {
        _ if id < 0 => Err(Errno::EINVAL),
        IPC_INFO | SHM_INFO => {
            let (usage, last_place) = segments.usage(kernel);
            match command {
                IPC_INFO => task.write(buffer.into(), &Segments::LIMITS)?,
                _ => task.write(buffer.into(), &usage)?,
            }
            return Ok(last_place as u64);
        }
        IPC_STAT | SHM_STAT | SHM_STAT_ANY => {
            let segment = if command == IPC_STAT { find() } else { segments.at(kernel, id) }?;
            if command != SHM_STAT_ANY {
                segment.check_readable(task)?;
            }
            task.write(buffer.into(), &segment.status(kernel))?;
            return Ok(if command == IPC_STAT { 0 } else { segment.id as u64 });
        }
        IPC_SET => {
            let new: SegmentStatus = task.read(buffer.into())?;
            find()?.set_ownership(task, new.ownership)
        }
        IPC_RMID => segments.remove(task, &*find()?),
        SHM_LOCK | SHM_UNLOCK => find()?.set_locked(task, command == SHM_LOCK),
        _ => Err(Errno::EINVAL),
    }
    .map(|()| 0)
}
