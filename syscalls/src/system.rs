//! The machine that the guest believes it is on.

use ravelin_abi::arch::MACHINE;
use ravelin_abi::process::{Caps, Sysinfo, Utsname};
use ravelin_sentry::Kernel;
use ravelin_sentry::namespace::UtsNamespace;
use ravelin_sentry::vfs::with_scratch;

use crate::prelude::*;

pub fn uname(task: &CurrentTask, to: UserPtr<Utsname>) -> Result<()> {
    let field = |text: &[u8]| std::array::from_fn(|index| text.get(index).copied().unwrap_or(0));
    let name = Utsname {
        sysname: field(b"Linux"),
        nodename: field(&task.namespaces().uts.hostname()),
        release: field(Kernel::RELEASE.as_bytes()),
        version: field(Kernel::VERSION.as_bytes()),
        machine: field(MACHINE.as_bytes()),
        domainname: field(&task.namespaces().uts.domain_name()),
    };
    task.write(to, &name)
}

fn read_name(task: &CurrentTask, name: UserPtr<u8>, len: u32) -> Result<Vec<u8>> {
    task.namespaces().uts.header.require(task, Caps::SYS_ADMIN)?;
    let fits = len as usize <= UtsNamespace::LONGEST_NAME;
    if fits { task.read_array(name, len as usize) } else { Err(Errno::EINVAL) }
}

pub fn sethostname(task: &CurrentTask, name: UserPtr<u8>, len: u32) -> Result<()> {
    read_name(task, name, len).map(|name| task.namespaces().uts.set_hostname(name))
}

pub fn setdomainname(task: &CurrentTask, name: UserPtr<u8>, len: u32) -> Result<()> {
    read_name(task, name, len).map(|name| task.namespaces().uts.set_domain_name(name))
}

pub fn sysinfo(task: &CurrentTask, to: UserPtr<Sysinfo>) -> Result<()> {
    let (kernel, memory) = (task.kernel(), task.memory_use());
    let info = Sysinfo {
        uptime: kernel.clocks().read(task.boot_clock()).as_secs_f64().ceil() as i64,
        total_ram: task.total_memory(),
        loads: kernel.load_averages().map(|load| (load * 65536.0) as u64),
        free_ram: memory.free,
        shared_ram: memory.files,
        procs: kernel.tasks().threads().len() as u16,
        mem_unit: 1,
        ..Sysinfo::default()
    };
    task.write(to, &info)
}

/// The Sentry's own log is not the guest's business, so the kernel has nothing to say.
pub fn syslog(task: &CurrentTask, action: u32, to: GuestAddr, len: i32) -> Result<usize> {
    const READ: u32 = 2;
    const READ_ALL: u32 = 3;
    const READ_CLEAR: u32 = 4;
    const CONSOLE_LEVEL: u32 = 8;
    const SIZE_BUFFER: u32 = 10;
    const BUFFER_LEN: usize = 1 << 14;
    task.credentials().require(Caps::SYSLOG)?;
    match action {
        READ | READ_ALL | READ_CLEAR if to.is_null() || len < 0 => Err(Errno::EINVAL),
        READ if len > 0 => task.block_on(None, |_| (), || Err(Errno::EAGAIN)),
        CONSOLE_LEVEL if !(1..=8).contains(&len) => Err(Errno::EINVAL),
        SIZE_BUFFER => Ok(BUFFER_LEN),
        ..SIZE_BUFFER => Ok(0),
        _ => Err(Errno::EINVAL),
    }
}

pub fn getrandom(task: &CurrentTask, to: GuestAddr, len: usize, flags: u32) -> Result<usize> {
    const PIECE: usize = 64 << 10;
    let opposites = raw::GRND_RANDOM | raw::GRND_INSECURE;
    if flags & !(raw::GRND_NONBLOCK | opposites) != 0 || flags & opposites == opposites {
        return Err(Errno::EINVAL);
    }
    let writable = task.writable_len(to, len.min(i32::MAX as usize));
    let mut done = 0;
    while done < writable && (done == 0 || !task.signal_is_due()) {
        done += with_scratch(PIECE.min(writable - done), |piece| {
            task.kernel().random(piece)?;
            task.write_bytes(to + done as u64, piece).map(|()| piece.len())
        })?;
    }
    if done == 0 && len > 0 { Err(Errno::EFAULT) } else { Ok(done) }
}
