//! A stub, as a process of the host.
//!
//! The stub's pid is used only under a lock that the reaper takes too, so the pid cannot be reused
//! for another process meanwhile.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ravelin_abi::{Errno, GuestAddr, GuestRange, PAGE_SIZE, Result};

use super::layout::{GUEST_RANGE, TITLE, VDSO, check_copy};
use super::{EXIT_STOP, host_result};
use crate::sync::{Mutex, RwLock};
use crate::{AddressSpace, CpuTime, HostPid, ProcFile, ProcfsProxy, Resident};

pub struct HostProcess {
    /// `Some` from the stub's check-in until it is reaped.
    pid: RwLock<Option<HostPid>>,
    pub procfs: Arc<dyn ProcfsProxy>,
    /// The stub's `/proc/pid/mem`, opened for the first forced read or write.
    memory: OnceLock<File>,
    /// Nanoseconds that a [`super::SyscallTimer`] has charged to any of the stub's threads.
    pub(super) charged: AtomicU64,
    diagnosis: Mutex<Option<String>>,
}

impl HostProcess {
    pub fn new(pid: Option<HostPid>, procfs: Arc<dyn ProcfsProxy>) -> Arc<Self> {
        let (memory, diagnosis) = Default::default();
        Arc::new(Self { pid: RwLock::new(pid), procfs, memory, charged: 0.into(), diagnosis })
    }

    pub fn pid(&self) -> Option<HostPid> {
        *self.pid.read()
    }

    pub fn set_pid(&self, pid: Option<HostPid>) {
        *self.pid.write() = pid;
    }

    fn with_pid<T>(&self, action: impl FnOnce(HostPid) -> Result<T>) -> Result<T> {
        let pid = self.pid.read();
        action(pid.ok_or(Errno::ESRCH)?)
    }

    /// Returns false unless `thread` belongs to this process. Signal zero only makes that check.
    pub fn signal_thread(&self, thread: HostPid, signal: i32) -> bool {
        self.signal(Some(thread), signal)
    }

    pub fn kill(&self) {
        self.signal(None, libc::SIGKILL);
    }

    fn signal(&self, thread: Option<HostPid>, signal: i32) -> bool {
        let send = |procfs: &dyn ProcfsProxy, pid: HostPid| {
            // `rustix` has no `tgkill`.
            // SAFETY: the calls take no pointers.
            let directly = || unsafe {
                match thread {
                    Some(thread) => libc::tgkill(pid.0, thread.0, signal) == 0,
                    None => libc::kill(pid.0, signal) == 0,
                }
            };
            Some(procfs.send_signal(pid, thread, signal).unwrap_or_else(directly))
        };
        self.ask(send) == Some(true)
    }

    /// Kills the stub, and records the reason for the user.
    pub fn kill_with_reason(&self, diagnosis: String) {
        tracing::warn!("killing a stub: {diagnosis}");
        self.diagnosis.lock().get_or_insert(diagnosis);
        self.kill();
    }

    pub fn read(&self, from: GuestAddr, buffer: &mut [u8]) -> Result<()> {
        let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let remote = libc::iovec { iov_base: from.0 as *mut _, ..local };
        // SAFETY: the host writes only to `buffer`.
        let copy =
            |pid: HostPid| unsafe { libc::process_vm_readv(pid.0, &local, 1, &remote, 1, 0) };
        whole(local.iov_len, self.with_pid(|pid| host_result(copy(pid))))
    }

    pub fn write(&self, to: GuestAddr, bytes: &[u8]) -> Result<()> {
        let local =
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let remote = libc::iovec { iov_base: to.0 as *mut _, ..local };
        // SAFETY: in this process, the host only reads `bytes`.
        let copy =
            |pid: HostPid| unsafe { libc::process_vm_writev(pid.0, &local, 1, &remote, 1, 0) };
        whole(local.iov_len, self.with_pid(|pid| host_result(copy(pid))))
    }

    fn ask<T>(&self, question: impl FnOnce(&dyn ProcfsProxy, HostPid) -> Option<T>) -> Option<T> {
        self.with_pid(|pid| Ok(question(&*self.procfs, pid))).ok()?
    }

    pub fn thread_time(&self, thread: HostPid) -> Option<Duration> {
        self.ask(|procfs, pid| procfs.thread_time(pid, thread))
    }

    pub fn protect_from_oom(&self, is_protected: bool) {
        self.ask(|procfs, pid| {
            procfs.protect_from_oom(pid, is_protected);
            Some(())
        });
    }

    pub fn thread_count(&self) -> Option<usize> {
        self.ask(|procfs, pid| procfs.thread_count(pid))
    }

    /// The file for a forced copy of `len` bytes at `start`. Fails if any of those bytes are in the
    /// stub's own pages, other than the vDSO.
    fn memory_for(&self, start: GuestAddr, len: usize) -> Result<&File> {
        let range = GuestRange::at(start, len as u64);
        if !GUEST_RANGE.covers(range) && !VDSO.covers(range) {
            return Err(Errno::EIO);
        }
        if let Some(file) = self.memory.get() {
            return Ok(file);
        }
        let file = self.ask(|procfs, pid| procfs.open(pid, ProcFile::Memory)).ok_or(Errno::EIO)?;
        Ok(self.memory.get_or_init(|| file))
    }

    /// One of the process's CPU clocks: 0 counts all ticks, 1 user ticks, and 2 exact time.
    fn cpu_clock(&self, which: i32) -> Duration {
        self.with_pid(|pid| cpu_clock(!pid.0 << 3 | which)).unwrap_or_default()
    }

    /// The CPU time used by all of the stub's threads.
    pub fn exact_time(&self) -> Duration {
        self.cpu_clock(2)
    }
}

/// Reads a CPU-time clock of the host. `rustix` cannot name another process's clock, and looks for
/// the vDSO with host syscalls that the Sentry may not make.
pub fn cpu_clock(clock: libc::clockid_t) -> Result<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    host_result(unsafe { libc::clock_gettime(clock, &mut time) })?;
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Turns a partial copy into `EFAULT`, and any refusal by the host into `EPERM`.
fn whole(len: usize, copied: Result<isize>) -> Result<()> {
    match copied {
        Ok(copied) if copied as usize == len => Ok(()),
        Ok(_) | Err(Errno::EINVAL) => Err(Errno::EFAULT),
        Err(Errno::ENOSYS | Errno::EACCES) => Err(Errno::EPERM),
        Err(errno) => Err(errno),
    }
}

/// Owns a stub, and kills it on drop. `T` is the platform's own state for the stub.
pub struct Space<T> {
    pub process: Arc<HostProcess>,
    pub platform: T,
}

impl<T: Send + Sync> AddressSpace for Space<T> {
    fn read(&self, from: GuestAddr, buffer: &mut [u8]) -> Result<()> {
        check_copy(from, buffer.len())?;
        self.process.read(from, buffer)
    }

    fn write(&self, to: GuestAddr, bytes: &[u8]) -> Result<()> {
        check_copy(to, bytes.len())?;
        self.process.write(to, bytes)
    }

    fn force_read(&self, from: GuestAddr, buffer: &mut [u8]) -> Result<()> {
        Ok(self.process.memory_for(from, buffer.len())?.read_exact_at(buffer, from.0)?)
    }

    fn force_write(&self, to: GuestAddr, bytes: &[u8]) -> Result<()> {
        let memory = self.process.memory_for(to, bytes.len())?;
        let Err(error) = memory.write_all_at(bytes, to.0) else { return Ok(()) };
        // With `CONFIG_PROC_MEM_FORCE_PTRACE`, only a tracer can override protections through the
        // file.
        let write_page = |(index, part): (u64, &[u8])| {
            let to = to + index * PAGE_SIZE;
            memory.read_exact_at(&mut [0], to.0).is_ok()
                && self.process.ask(|procfs, pid| Some(procfs.write_as_tracer(pid, to, part)))
                    == Some(true)
        };
        let mut pages = (0..).zip(bytes.chunks(PAGE_SIZE as usize));
        if pages.all(write_page) { Ok(()) } else { Err(error.into()) }
    }

    fn open(&self, window: ProcFile) -> Result<File> {
        self.process.ask(|procfs, pid| procfs.open(pid, window)).ok_or(Errno::EIO)
    }

    fn kill(&self) {
        self.process.kill();
    }

    fn take_diagnosis(&self) -> Option<String> {
        self.process.diagnosis.lock().take()
    }

    /// A traced stub that is killed stops at `PTRACE_EVENT_EXIT`, and keeps its memory until the
    /// tracer detaches. So a successful read does not prove that the stub is alive.
    fn is_gone(&self) -> bool {
        let look = libc::WEXITED | libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT;
        let event = self.process.with_pid(|pid| wait(libc::P_PID, pid, look));
        matches!(event, Ok(Event { code: libc::CLD_TRAPPED, status: EXIT_STOP, .. }))
            || self.process.read(VDSO.start, &mut [0]) == Err(Errno::ESRCH)
    }

    /// Splits the exact time into user and system time in the ratio of their ticks, as Linux does.
    fn cpu_time(&self) -> CpuTime {
        let [user, all, exact] = [1, 0, 2].map(|which| self.process.cpu_clock(which));
        let share = if all.is_zero() { 1.0 } else { user.div_duration_f64(all).min(1.0) };
        let user = exact.mul_f64(share).min(exact);
        let charged = Duration::from_nanos(self.process.charged.load(Ordering::Relaxed));
        CpuTime { user, system: exact - user + charged }
    }

    fn resident(&self) -> Resident {
        self.process.ask(|procfs, pid| procfs.resident(pid)).unwrap_or_default()
    }

    fn set_title(&self, title: &[u8]) -> Option<HostPid> {
        let title = &title[..title.len().min(PAGE_SIZE as usize - 1)];
        let _ = self.process.write(TITLE, &[title, &[0]].concat());
        self.process.pid()
    }
}

impl<T> Drop for Space<T> {
    fn drop(&mut self) {
        self.process.kill();
    }
}

/// What `waitid` reports.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// Zero if `WNOHANG` found nothing.
    pub pid: HostPid,
    pub code: i32,
    pub status: i32,
}

/// `waitid`, for both processes and threads. The wrapper in `rustix` does not report the pid.
pub fn wait(kind: libc::idtype_t, id: HostPid, flags: i32) -> Result<Event> {
    loop {
        // SAFETY: zeroes are a valid `siginfo_t`, which is all that the call writes, and the fields
        // read are those that `waitid` fills.
        let (result, event) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let result = libc::waitid(kind, id.0 as libc::id_t, &mut info, flags | libc::__WALL);
            let (pid, status) = (HostPid(info.si_pid()), info.si_status());
            (result, Event { pid, code: info.si_code, status })
        };
        match host_result(result) {
            Err(Errno::EINTR) => {}
            result => return result.map(|_| event),
        }
    }
}
