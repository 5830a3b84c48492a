//! Starting the template.
//!
//! Its program is made here and run from memory, with no arguments and no environment. It follows
//! a script of host calls that removes all that `execve` gave it and ends with its seccomp filter.

use std::ffi::{CStr, c_void};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use libc::c_long;
use nix::errno::Errno as HostErrno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use ravelin_abi::arch::USER_END;
use ravelin_abi::signal::SigSet;
use ravelin_abi::{Errno, GuestAddr, PAGE_SIZE, Plain, raw};
use zerocopy::IntoBytes;

use super::filter::Instruction;
use super::{HostCall, fd, layout, wait};
use crate::{HostPid, Timekeeper, arch};

const NAME: &CStr = c"ravelin-stub";
/// The steps fill the first half of their page, and what they point to the second.
const DATA: u64 = PAGE_SIZE / 2;
/// Above [`fd`], so that moving an inherited descriptor into place overwrites no other.
const FIRST_INHERITED: u64 = fd::HANDOVER + 1;

/// A running template.
pub struct Template {
    /// Also the id of the process group of all stubs.
    pub pid: HostPid,
    pub clock: Timekeeper,
    /// Every stub dies when this closes.
    pub lifeline: OwnedFd,
    pub listener: Option<OwnedFd>,
}

/// The template's first moves.
#[derive(Default)]
pub struct Script {
    steps: Vec<[u64; 8]>,
    /// What each step is for, to say when it fails.
    purposes: Vec<&'static str>,
    data: Vec<u8>,
    inherited: Vec<OwnedFd>,
}

impl Script {
    /// Begins with the steps that leave the template with nothing but its image.
    pub fn new() -> Self {
        let mut script = Self::default();
        let image_end = layout::BASE + layout::IMAGE_LEN;
        script.call("unmap", libc::SYS_munmap, [0, layout::BASE.0]);
        script.call("unmap", libc::SYS_munmap, [image_end.0, USER_END - image_end]);
        script.try_call(libc::SYS_close, [fd::HANDOVER]);
        let name = script.data(NAME.to_bytes_with_nul());
        script.try_call(libc::SYS_prctl, [libc::PR_SET_NAME as u64, name]);
        // A limit of one byte keeps guest memory from a handler of core dumps too: core(5).
        let no_core = script.value([1_u64, 1]);
        script.try_call(libc::SYS_setrlimit, [libc::RLIMIT_CORE.into(), no_core]);
        script
    }

    pub fn call<const N: usize>(&mut self, purpose: &'static str, number: c_long, args: [u64; N]) {
        self.purposes.push(purpose);
        self.step(HostCall::new(number, args), self.purposes.len() as u64);
    }

    fn try_call<const N: usize>(&mut self, number: c_long, args: [u64; N]) {
        self.step(HostCall::new(number, args), 0);
    }

    fn step(&mut self, HostCall { number, args: [a, b, c, d, e, f] }: HostCall, status: u64) {
        self.steps.push([number as u64, a, b, c, d, e, f, status]);
    }

    /// Gives the address at which the template will find `value`.
    pub fn value(&mut self, value: impl Plain) -> u64 {
        self.data(value.as_bytes())
    }

    fn data(&mut self, bytes: &[u8]) -> u64 {
        let offset = self.data.len().next_multiple_of(8);
        self.data.resize(offset, 0);
        self.data.extend(bytes);
        layout::SCRIPT.0 + DATA + offset as u64
    }

    /// Gives the number under which the template will have `file` while it boots.
    pub fn inherit(&mut self, file: impl AsFd) -> io::Result<u64> {
        let copy = fcntl(file, FcntlArg::F_DUPFD(FIRST_INHERITED as i32))?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        self.inherited.push(unsafe { OwnedFd::from_raw_fd(copy) });
        Ok(copy as u64)
    }

    pub fn block_signals(&mut self, blocked: SigSet) {
        let args = [libc::SIG_SETMASK as u64, self.value(blocked), 0, size_of::<SigSet>() as u64];
        self.call("set its signal mask", libc::SYS_rt_sigprocmask, args);
    }

    /// Starts the template, which installs `filter` and goes on at `ready`. With `listen`, it also
    /// has that filter, whose listener comes to the Sentry.
    pub fn boot(
        mut self,
        filter: &[Instruction],
        listen: Option<&[Instruction]>,
        ready: GuestAddr,
    ) -> io::Result<Template> {
        let (clock, clock_file) = Timekeeper::new()?;
        let (prot, flags) = (libc::PROT_READ as u64, (libc::MAP_SHARED | libc::MAP_FIXED) as u64);
        let args = [layout::CLOCK.0, PAGE_SIZE, prot, flags, self.inherit(clock_file)?];
        self.call("map the clock", libc::SYS_mmap, args);

        let (stubs_end, lifeline) = io::pipe()?;
        let stubs_end = self.inherit(stubs_end)?;
        self.call("hold the lifeline", libc::SYS_dup2, [stubs_end, fd::LIFELINE]);
        let (mut booted, announce) = io::pipe()?;
        let announce = self.inherit(announce)?;
        self.call("move a descriptor", libc::SYS_dup2, [announce, fd::FILE]);
        self.call("close descriptors", libc::SYS_close_range, [FIRST_INHERITED, u32::MAX.into()]);
        self.call("say that it is ready", libc::SYS_write, [fd::FILE, layout::BASE.0, 1]);
        self.call("close descriptors", libc::SYS_close, [fd::FILE]);

        let program = [filter.len() as u64, self.data(filter.as_bytes())];
        let args = [libc::SECCOMP_SET_MODE_FILTER.into(), 0, self.value(program)];
        self.call("install its seccomp filter", libc::SYS_seccomp, args);
        self.step(HostCall::new(-1, [ready.0]), 0);

        let (pid, listener) = spawn(&self.image()?, stubs_end as i32, listen)?;
        self.inherited.clear();
        if booted.read_exact(&mut [0]).is_err() {
            let end = wait(libc::P_PID, pid, libc::WEXITED)?;
            if end.code != libc::CLD_EXITED {
                return Err(io::Error::other(format!(
                    "the stub was killed by signal {}",
                    end.status
                )));
            }
            let step = end.status as usize;
            let purpose = self.purposes.get(step.wrapping_sub(1)).unwrap_or(&"start");
            return Err(io::Error::other(format!("the stub could not {purpose}")));
        }
        Ok(Template { pid, clock, lifeline: lifeline.into(), listener })
    }

    fn image(&self) -> io::Result<File> {
        let script = layout::SCRIPT - layout::BASE;
        let parts = [
            (arch::stub::code(), script),
            (self.steps.as_bytes(), script + DATA),
            (&self.data, layout::VDSO.start - layout::BASE),
            (arch::vdso::image(), layout::IMAGE_LEN),
        ];
        let mut image = Vec::new();
        for (part, end) in parts {
            image.extend(part);
            assert!(image.len() <= end as usize, "a part of the stub has outgrown its room");
            image.resize(end as usize, 0);
        }
        // Linux 6.3 added the flag, and a setting that makes it necessary.
        let executable = MFdFlags::from_bits_retain(raw::MFD_EXEC);
        let memory = memfd_create(NAME, MFdFlags::MFD_CLOEXEC | executable)
            .or_else(|_| memfd_create(NAME, MFdFlags::MFD_CLOEXEC))?;
        let mut file = File::from(memory);
        file.write_all(&image)?;
        Ok(file)
    }
}

/// What the child needs, and what it leaves for its parent.
struct Launch<'a> {
    image: i32,
    lifeline: i32,
    listen: Option<&'a [Instruction]>,
    listener: Option<OwnedFd>,
    failure: Option<(&'static str, HostErrno)>,
}

/// Runs `image` in a child that shares our memory and descriptors up to its `execve`. So nothing is
/// copied, and the listener that it makes is ours.
fn spawn(
    image: &File,
    lifeline: i32,
    listen: Option<&[Instruction]>,
) -> io::Result<(HostPid, Option<OwnedFd>)> {
    extern "C" fn child(launch: *mut c_void) -> i32 {
        // SAFETY: the parent passes its `Launch`, and sleeps until we have gone.
        let launch = unsafe { &mut *launch.cast::<Launch>() };
        launch.failure = launch.exec().err();
        1
    }

    let image = image.as_raw_fd();
    let mut launch = Launch { image, lifeline, listen, listener: None, failure: None };
    let mut stack = Vec::<u128>::with_capacity(4096);
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::SIGCHLD;
    // SAFETY: the child has a stack of its own and makes only host calls, while this thread sleeps.
    let pid = unsafe { libc::clone(child, top.cast(), flags, (&raw mut launch).cast()) };
    let pid = HostPid(HostErrno::result(pid)?);
    let Some((step, errno)) = launch.failure else { return Ok((pid, launch.listener)) };
    wait(libc::P_PID, pid, libc::WEXITED)?;
    Err(io::Error::other(match errno {
        HostErrno::EBUSY => {
            "an outer sandbox has the one seccomp listener; use --platform ptrace".into()
        }
        _ => format!("cannot {step}: {}", Errno::from(errno)),
    }))
}

impl Launch<'_> {
    fn exec(&mut self) -> Result<(), (&'static str, HostErrno)> {
        let check = |step, result: c_long| HostErrno::result(result).map_err(|errno| (step, errno));
        let arm = |command: u32, value: i32| {
            // SAFETY: these commands take a number.
            let result = unsafe { libc::fcntl(self.lifeline, command as i32, value) };
            check("arm the lifeline", result.into())
        };
        // Not a session: the host may schedule each of those as a group, and a yield hands over only
        // within one (sched(7), "The autogroup feature").
        let group = nix::unistd::getpid();
        nix::unistd::setpgid(group, group).map_err(|errno| ("start a process group", errno))?;
        arm(raw::F_SETOWN, -group.as_raw())?;
        arm(raw::F_SETSIG, libc::SIGKILL)?;
        arm(raw::F_SETFL, libc::O_ASYNC)?;
        nix::sys::prctl::set_no_new_privs().map_err(|errno| ("give up privileges", errno))?;

        if let Some(filter) = self.listen {
            let program = [filter.len(), filter.as_ptr().expose_provenance()];
            let (mode, flags) =
                (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
            // SAFETY: `program` has the layout of a `sock_fprog`, and points to its instructions.
            let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) };
            let listener = check("make a seccomp listener", listener)?;
            // SAFETY: the descriptor is new, and nothing else owns it.
            self.listener = Some(unsafe { OwnedFd::from_raw_fd(listener as i32) });
        }
        let args = [NAME.as_ptr(), std::ptr::null()];
        // SAFETY: the path is a string, and both lists end in null.
        let result = unsafe {
            let (path, env) = (c"".as_ptr(), &args[1]);
            libc::syscall(libc::SYS_execveat, self.image, path, &args, env, libc::AT_EMPTY_PATH)
        };
        check("run the stub from memory", result).map(drop)
    }
}
