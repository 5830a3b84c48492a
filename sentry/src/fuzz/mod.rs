//! Fuzz targets for the guest input that the kernel parses. They run as a kernel's task, with a
//! real stub for its memory, in which no guest code ever runs.

mod filters;
mod frames;
mod fuse;
mod netlink;
mod packets;
mod programs;
#[path = "../../../fuzz/target.rs"]
mod target;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;

use ravelin_abi::fs::{Mode, MountFlags};
use ravelin_abi::memory::{MapFlags, Prot};
use ravelin_abi::{Errno, GuestAddr, GuestRange};
use ravelin_gofer::net::Notices;
use ravelin_gofer::{Client, Policy, Server};
use ravelin_platform::{Kind, ProcfsProxy};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

pub use self::filters::FILTERS;
pub use self::frames::SIGNAL_FRAMES;
pub use self::fuse::FUSE;
pub use self::netlink::NETLINK;
pub use self::packets::PACKETS;
pub use self::programs::PROGRAMS;
use crate::mm::MapRequest;
use crate::net::Outside;
use crate::{CurrentTask, Kernel, KernelConfig, Machine, fs, vfs};

/// All the memory that the task has.
const MEMORY: GuestRange = GuestRange::new(GuestAddr(0x10_0000), GuestAddr(0x11_0000));

/// The calling thread's task, which is root in an empty tmpfs. It lasts as long as the process.
fn task() -> &'static CurrentTask {
    thread_local!(static TASK: &'static CurrentTask = Box::leak(Box::new(boot())));
    TASK.with(|task| *task)
}

/// Puts as much of `input` as fits at the start of [`MEMORY`], and says how much that is.
fn plant(input: &[u8]) -> usize {
    let len = input.len().min(MEMORY.len() as usize);
    task().write_bytes(MEMORY.start, &input[..len]).unwrap();
    len
}

fn boot() -> CurrentTask {
    let (ours, theirs) =
        socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    thread::spawn(move || Server::new(&Policy::default()).serve(theirs.as_fd()));
    let kernel = Kernel::new(KernelConfig {
        platform: ravelin_platform::start(Kind::Seccomp, Arc::new(NoProcfs)).unwrap(),
        gofer: Client::new(ours, (0, 0)),
        outside: Outside::new(None, None, Notices::on_standard_error(None), 0),
        syscalls: |_, _, _| Err(Errno::ENOSYS),
        ring_operations: &[],
        machine: Machine { cpus: 1, memory: 1 << 30, descriptors: 1024, ..Machine::default() },
        hostname: Vec::new(),
        is_command_init: false,
        strace: None,
        statistics: None,
        audit: None,
    });
    let task = kernel.command().first_thread().unwrap();
    let root = fs::tmpfs(&task, Mode::new(0o755));
    vfs::mount_at_boot(&task, b"/", root, MountFlags::empty()).unwrap();
    let flags = MapFlags::PRIVATE | MapFlags::ANONYMOUS | MapFlags::FIXED;
    let (address, len, prot) = (MEMORY.start, MEMORY.len(), Prot::READ_WRITE);
    task.map(&MapRequest { address, len, prot, flags, file: None, offset: 0 }).unwrap();
    task
}

struct NoProcfs;

impl ProcfsProxy for NoProcfs {}

/// One test, since a process can have only one platform: it reaps all children.
#[test]
fn no_input_that_the_kernel_parses_harms_it() {
    PROGRAMS.exercise(150);
    SIGNAL_FRAMES.exercise(500);
    NETLINK.exercise(200);
    PACKETS.exercise(100);
    FILTERS.exercise(2000);
    FUSE.exercise(100);
}
