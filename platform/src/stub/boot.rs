//! Starts the template stub.
//!
//! The template's program is built here and [run from memory](super::spawn). It follows a script of
//! host syscalls that removes everything else from its process, and finally installs its seccomp
//! filter.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use libc::c_long;
use ravelin_abi::arch::USER_END;
use ravelin_abi::signal::SigSet;
use ravelin_abi::{Errno, GuestAddr, GuestRange, PAGE_SIZE, Plain};
use zerocopy::IntoBytes;

use super::filter::Instruction;
use super::spawn::{NAME, Spawned, spawn};
use super::{HostCall, fd, host_result, layout, sealed, wait};
use crate::{HostPid, Timekeeper, arch};

/// The offset of the steps' data in the script's page. The steps themselves fill the first half.
const DATA: u64 = PAGE_SIZE / 2;
const MOST_VDSO_PAGES: u64 = 3;
/// Higher than every number in [`fd`], so that moving an inherited descriptor into place overwrites
/// no other inherited descriptor.
const FIRST_INHERITED: u64 = fd::HANDOVER + 1;

pub fn no_shared_memory(errno: Errno) -> io::Error {
    io::Error::other(format!("cannot make a memfd for shared memory: {errno}"))
}

/// A running template.
pub struct Template {
    pub pid: HostPid,
    /// The process group of all stubs.
    pub group: HostPid,
    pub clock: Timekeeper,
    /// The host kills every stub when this descriptor closes.
    pub liveness_pipe: OwnedFd,
    pub listener: Option<OwnedFd>,
}

/// The host syscalls that the template makes as it boots.
#[derive(Default)]
pub struct Script {
    steps: Vec<[u64; 8]>,
    /// What each step does, for the error message if it fails.
    purposes: Vec<&'static str>,
    data: Vec<u8>,
    inherited: Vec<OwnedFd>,
}

impl Script {
    /// Begins a script with the steps that unmap everything but the template's image. The platform
    /// will use the addresses from [`layout::BASE`] to `end`.
    pub fn new(end: GuestAddr) -> io::Result<Self> {
        sealed::check_free(GuestRange::new(layout::BASE, end))?;
        let mut script = Self::default();
        script.clear_memory();
        script.try_call(libc::SYS_arch_prctl, [arch::stub::SET_THREAD_POINTER, 0]);
        script.try_call(libc::SYS_close, [fd::HANDOVER]);
        let name = script.data(NAME.to_bytes_with_nul());
        script.try_call(libc::SYS_prctl, [libc::PR_SET_NAME as u64, name]);
        // A limit of exactly one byte also stops core dumps to a pipe, which would give guest
        // memory to the host's crash handler: core(5).
        let no_core = script.value([1_u64, 1]);
        script.try_call(libc::SYS_setrlimit, [libc::RLIMIT_CORE.into(), no_core]);
        Ok(script)
    }

    /// Maps [`layout::TITLE`], and makes it the command line, which starts as the stub's name. If the
    /// arguments do not end in NUL, the host reads on into the environment, up to the first NUL. A
    /// host without `CONFIG_CHECKPOINT_RESTORE` refuses the change.
    pub fn add_title(&mut self) {
        let (start, end) = (layout::TITLE.0, layout::TITLE.0 + PAGE_SIZE);
        let prot = (libc::PROT_READ | libc::PROT_WRITE) as u64;
        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED) as u64;
        self.call("map a page", libc::SYS_mmap, [start, PAGE_SIZE, prot, flags]);
        self.try_call(libc::SYS_prctl, [libc::PR_GET_NAME as u64, start]);
        // A `prctl_mm_map`: the code, then no data, heap or stack, then the arguments and the
        // environment. The rest keeps the auxiliary vector and the executable as they are.
        let mut map = [start; 13];
        map[..2].copy_from_slice(&[layout::BASE.0, layout::SCRIPT.0]);
        map[7..].copy_from_slice(&[start, start + 1, start + 1, end, 0, u64::MAX << 32]);
        let [set, whole] = [libc::PR_SET_MM, libc::PR_SET_MM_MAP].map(|it| it as u64);
        let args = [set, whole, self.value(map), size_of_val(&map) as u64];
        self.try_call(libc::SYS_prctl, args);
    }

    fn clear_memory(&mut self) {
        let image = GuestRange::at(layout::BASE, layout::IMAGE_LEN);
        // The host remembers the vDSO's last address, and returns there from a 32-bit syscall. In a
        // fork, that would leak an address of the Sentry's to the guest, so move the vDSO first.
        // Its length is unknown, and only the `mremap` with the right length succeeds.
        if let Some(vdso) = sealed::host_vdso().filter(|&it| !image.contains(it)) {
            let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64;
            for len in (1..=MOST_VDSO_PAGES).map(|pages| pages * PAGE_SIZE) {
                self.try_call(libc::SYS_mremap, [vdso.0, len, len, flags, layout::MACHINE.start.0]);
            }
        }
        let mut kept = Vec::from_iter(sealed::pages().into_iter().chain([image]));
        kept.sort_by_key(|range| range.start);
        let mut start = GuestAddr::NULL;
        for range in kept.into_iter().chain([GuestRange::new(USER_END, USER_END)]) {
            if start < range.start {
                let purpose = "unmap its memory, of which more than the vDSO may be sealed";
                self.call(purpose, libc::SYS_munmap, [start.0, range.start - start]);
            }
            start = range.end;
        }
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

    /// Adds `value` to the script's data, and returns its address in the template.
    pub fn value(&mut self, value: impl Plain) -> u64 {
        self.data(value.as_bytes())
    }

    fn data(&mut self, bytes: &[u8]) -> u64 {
        let offset = self.data.len().next_multiple_of(8);
        self.data.resize(offset, 0);
        self.data.extend(bytes);
        layout::SCRIPT.0 + DATA + offset as u64
    }

    /// Returns the descriptor number under which the template will have `file` while it boots.
    pub fn inherit(&mut self, file: impl AsFd) -> io::Result<u64> {
        // `rustix` has only `F_DUPFD_CLOEXEC`, and the copy must survive `execve`.
        // SAFETY: the command takes a number.
        let copy = unsafe { libc::fcntl(file.as_fd().as_raw_fd(), libc::F_DUPFD, FIRST_INHERITED) };
        let copy = host_result(copy)?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        self.inherited.push(unsafe { OwnedFd::from_raw_fd(copy) });
        Ok(copy as u64)
    }

    pub fn block_signals(&mut self, blocked: SigSet) {
        let args = [libc::SIG_SETMASK as u64, self.value(blocked), 0, size_of::<SigSet>() as u64];
        self.call("set its signal mask", libc::SYS_rt_sigprocmask, args);
    }

    /// Starts the template, which installs `filter` and then jumps to `ready`. If `listen` is
    /// given, the template has that filter too, and the Sentry gets the filter's listener.
    pub fn boot(
        mut self,
        filter: &[Instruction],
        listen: Option<&[Instruction]>,
        ready: GuestAddr,
    ) -> io::Result<Template> {
        let (clock, clock_file) = Timekeeper::new().map_err(no_shared_memory)?;
        let (prot, flags) = (libc::PROT_READ as u64, (libc::MAP_SHARED | libc::MAP_FIXED) as u64);
        let args = [layout::CLOCK.0, PAGE_SIZE, prot, flags, self.inherit(clock_file)?];
        self.call("map the clock", libc::SYS_mmap, args);

        let (stubs_end, liveness_pipe) = io::pipe()?;
        let stubs_end = self.inherit(stubs_end)?;
        self.call("hold the liveness pipe", libc::SYS_dup2, [stubs_end, fd::LIVENESS_PIPE]);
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

        let Spawned { pid, group, listener } = spawn(&self.image(), stubs_end as i32, listen)?;
        self.inherited.clear();
        if booted.read_exact(&mut [0]).is_err() {
            let end = wait(libc::P_PID, pid, libc::WEXITED)?;
            let cause = if end.code != libc::CLD_EXITED {
                format!("the stub was killed by signal {}", end.status)
            } else if end.status >= arch::stub::CANNOT_MAP {
                let errno = Errno::from_raw(end.status - arch::stub::CANNOT_MAP);
                format!("cannot map a memfd for execution: {errno}")
            } else {
                let purpose = self.purposes.get((end.status as usize).wrapping_sub(1));
                format!("the stub could not {}", purpose.unwrap_or(&"start"))
            };
            return Err(io::Error::other(cause));
        }
        Ok(Template { pid, group, clock, liveness_pipe: liveness_pipe.into(), listener })
    }

    fn image(&self) -> Vec<u8> {
        let script = layout::SCRIPT - layout::BASE;
        let parts = [
            (arch::stub::code(), PAGE_SIZE),
            (ravelin_shortcuts::IMAGE, script),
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
        image
    }
}
