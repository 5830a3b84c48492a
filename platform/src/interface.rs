//! The interface that every platform implements. `tests/contract/` checks each platform against it.

use std::fmt;
use std::fs::File;
use std::ops::{Add, Sub};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use ravelin_abi::arch::{Registers, TrapInfo};
use ravelin_abi::memory::Prot;
use ravelin_abi::signal::Signal;
use ravelin_abi::{GuestAddr, GuestRange, Result};

use crate::{FpState, HostFile, Shortcuts, Timekeeper};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Started by the `ravelin-kvm` crate.
    Kvm,
    Seccomp,
    Ptrace,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Kvm, Self::Seccomp, Self::Ptrace];
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kvm => "kvm",
            Self::Seccomp => "seccomp",
            Self::Ptrace => "ptrace",
        })
    }
}

/// The platforms to try, in order, without repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Platforms([Option<Kind>; Kind::ALL.len()]);

impl Platforms {
    /// The platforms that are tried if the user names none.
    pub const AUTO: Self = Self([Some(Kind::Seccomp), Some(Kind::Ptrace), None]);

    pub fn iter(self) -> impl Iterator<Item = Kind> {
        self.0.into_iter().flatten()
    }
}

impl From<Kind> for Platforms {
    fn from(kind: Kind) -> Self {
        Self([Some(kind), None, None])
    }
}

/// Concatenates lists, and drops repeats.
impl FromIterator<Self> for Platforms {
    fn from_iter<T: IntoIterator<Item = Self>>(lists: T) -> Self {
        let mut joined = [None; Kind::ALL.len()];
        for kind in lists.into_iter().flat_map(Self::iter) {
            let place = joined.iter_mut().find(|it| it.is_none_or(|other| other == kind));
            *place.expect("there is a place for each kind") = Some(kind);
        }
        Self(joined)
    }
}

/// Why a platform does not work on this host.
#[derive(Debug, thiserror::Error)]
#[error("cannot use --platform {kind}: {cause}")]
pub struct StartError {
    pub kind: Kind,
    pub cause: String,
}

/// A host process or thread, as the Sentry's pid namespace numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HostPid(pub i32);

/// Bytes of memory that an address space has in RAM, and the faults that brought them there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resident {
    pub total: u64,
    /// The part of `total` that belongs to files and shared memory.
    pub shared: u64,
    /// The highest value that `total` has had.
    pub peak: u64,
    /// Not included in `total`.
    pub page_tables: u64,
    pub minor_faults: u64,
    pub major_faults: u64,
}

/// A file in the host's `/proc` folder of a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcFile {
    /// `mem`, for reading and writing.
    Memory,
    /// `pagemap`, with no frame numbers in it.
    Pages,
    /// `smaps`.
    Mappings,
}

/// Reads the host's `/proc` and acts on stubs for the Sentry, which is confined and cannot do so
/// itself. The default methods report nothing and do nothing.
///
/// The platform calls these methods with its locks held, so they must take no lock of the Sentry's,
/// and must not call back into the platform.
pub trait ProcfsProxy: Send + Sync {
    fn resident(&self, _process: HostPid) -> Option<Resident> {
        None
    }

    /// The processor time of one thread, as of the host's last tick.
    fn thread_time(&self, _process: HostPid, _thread: HostPid) -> Option<Duration> {
        None
    }

    fn thread_count(&self, _process: HostPid) -> Option<usize> {
        None
    }

    /// The Sentry's children in the process group of `member`, or at least the newest thousand. The
    /// list is empty if `member` has ended.
    fn group(&self, _member: HostPid) -> Vec<HostPid> {
        Vec::new()
    }

    fn open(&self, _process: HostPid, _window: ProcFile) -> Option<File> {
        None
    }

    /// Writes at most one page regardless of its protections, on a host that lets only a tracer do
    /// that through [`ProcFile::Memory`]. Returns whether the write succeeded.
    fn write_as_tracer(&self, _process: HostPid, _to: GuestAddr, _bytes: &[u8]) -> bool {
        false
    }

    /// If `is_protected`, sets the OOM score of `process` so that the host kills it no sooner than
    /// the Sentry. Otherwise restores the score that other stubs have.
    fn protect_from_oom(&self, _process: HostPid, _is_protected: bool) {}

    /// Whether stubs are to have command lines that can be changed, also by their guests.
    fn wants_titles(&self) -> bool {
        false
    }

    /// Reports that a new stub was needed, and that no template is left to fork it from.
    fn report_no_template(&self) {}

    /// Sends a signal on behalf of a Sentry that may not send signals, and returns whether it was
    /// sent. Returns `None` if the Sentry should send the signal itself.
    fn send_signal(
        &self,
        _process: HostPid,
        _thread: Option<HostPid>,
        _signal: i32,
    ) -> Option<bool> {
        None
    }
}

/// Processor time that guest code has used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuTime {
    pub user: Duration,
    pub system: Duration,
}

impl CpuTime {
    pub fn total(self) -> Duration {
        self.user + self.system
    }
}

impl Add for CpuTime {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { user: self.user + other.user, system: self.system + other.system }
    }
}

impl Sub for CpuTime {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        let total = self.total().saturating_sub(other.total());
        let user = self.user.saturating_sub(other.user).min(total);
        Self { user, system: total - user }
    }
}

pub trait Platform: Send + Sync {
    fn kind(&self) -> Kind;

    /// Creates an address space in which no guest code has ever run, and returns its first thread.
    /// All of [`crate::GUEST_RANGE`] is unmapped in it or, on a host that seals its own vDSO, the
    /// part below [`crate::free_end`].
    fn create(&self) -> Result<Box<dyn Context>>;

    /// Makes a source of address spaces that has a template of its own, and gives that template.
    fn new_source(&self) -> Result<(Box<dyn StubSource>, HostPid)>;

    /// The clock that the vDSO reads.
    fn clock(&self) -> &Timekeeper;

    /// The address to which patched call sites should jump, or `None` if patching gains nothing.
    fn syscall_entry(&self) -> Option<GuestAddr> {
        None
    }

    /// The host syscalls that the platform makes once it has started, for the Sentry's allowlist.
    fn host_syscalls(&self) -> Vec<libc::c_long>;

    /// The only socket on which the platform calls `sendmsg`, if there is one.
    fn handover_socket(&self) -> Option<RawFd> {
        None
    }
}

/// Forks stubs from one template, whose control group and OOM score they inherit on the host.
pub trait StubSource: Send + Sync {
    /// As [`Platform::create`].
    fn create(&self) -> Result<Box<dyn Context>>;
}

/// Guest memory, accessible from any thread of the Sentry. The memory exists for as long as this
/// object or any of its [`Context`]s does.
pub trait AddressSpace: Send + Sync {
    /// Fails with `EPERM` on hosts that deny one process the memory of another.
    fn read(&self, from: GuestAddr, buffer: &mut [u8]) -> Result<()>;

    fn write(&self, to: GuestAddr, bytes: &[u8]) -> Result<()>;

    /// Reads regardless of page protections. Fails with `EIO` at a page that is not mapped.
    fn force_read(&self, from: GuestAddr, buffer: &mut [u8]) -> Result<()>;

    /// Writes to private pages regardless of their protections, which changes no file. Fails with
    /// `EIO` at a page that is not mapped, or that is shared and not writable.
    fn force_write(&self, to: GuestAddr, bytes: &[u8]) -> Result<()>;

    /// Opens one of the host's `/proc` files for this address space.
    fn open(&self, window: ProcFile) -> Result<File>;

    /// Ends every thread at once: each of their contexts returns [`Stop::Gone`].
    fn kill(&self);

    /// Returns why the platform killed the address space. Only the first caller gets the reason.
    fn take_diagnosis(&self) -> Option<String>;

    /// Whether the address space has been killed. A thread that is not running guest code has no
    /// other way to find out.
    fn is_gone(&self) -> bool;

    /// The time used by all threads that have ever run here.
    fn cpu_time(&self) -> CpuTime;

    fn resident(&self) -> Resident;

    /// Has the host show `title` as the stub's command line, if [stubs have
    /// titles](ProcfsProxy::wants_titles). Gives the stub, unless it has ended.
    fn set_title(&self, title: &[u8]) -> Option<HostPid>;
}

/// One guest thread. It may move to another thread of the Sentry until it is first used.
///
/// An address that is not mapped with the needed access gives `EFAULT`, and so does an address of
/// the platform's own. Every method fails with `ESRCH` once the address space is gone.
pub trait Context: Send {
    fn space(&self) -> Arc<dyn AddressSpace>;

    fn interrupter(&self) -> Arc<dyn Interrupt>;

    /// Runs guest code from `registers`, and updates them to the state in which it stopped.
    fn run(&mut self, registers: &mut Registers) -> Stop;

    /// Polls `is_over` briefly, if the platform finds that cheaper than a sleep and a wake-up.
    fn spin_until(&mut self, _is_over: &dyn Fn() -> bool) {}

    /// Tells the platform that the guest thread is unlikely to run again soon.
    fn expect_long_stop(&mut self) {}

    /// Tells the platform that the Sentry's thread is about to sleep (`true`), or has woken up.
    fn set_sleeping(&mut self, _is_sleeping: bool) {}

    /// Applies changes to the memory map in order, and stops at the first that fails.
    fn change(&mut self, changes: &[Change<'_>]) -> Result<()>;

    /// Like [`Self::change`], but may defer the changes to the start of the next run, which stops at
    /// once if one fails. They are not ordered with other threads' changes, and must map no file if
    /// the stub has other threads. Until [`Self::finish_changes`], the caller may only run the
    /// guest once.
    fn change_soon(&mut self, changes: &[Change<'_>]) -> Result<()> {
        self.change(changes)
    }

    /// Makes the deferred changes unless a run has made them, and returns their result.
    fn finish_changes(&mut self) -> Result<()> {
        Ok(())
    }

    /// `None` if this platform's stubs answer no syscall themselves.
    fn shortcuts(&self) -> Option<&Shortcuts> {
        None
    }

    /// Has the next run interrupted once it has lasted for about `limit`. Only a context that has
    /// [shortcuts](Self::shortcuts) can do this.
    fn limit_next_run(&mut self, _limit: Duration) {}

    /// Wakes up to `count` of the threads that wait on the host for this private futex, by a
    /// shortcut. Returns how many there were.
    fn wake_on_host(&mut self, _futex: GuestAddr, _count: usize) -> usize {
        0
    }

    /// Copies the address space, and returns the only thread of the copy.
    fn fork(&mut self) -> Result<Box<dyn Context>>;

    /// Adds a thread to the address space.
    fn spawn(&mut self) -> Result<Box<dyn Context>>;

    fn read(&mut self, from: GuestAddr, buffer: &mut [u8]) -> Result<()>;

    /// Writes guest memory. Every thread sees the bytes once this returns.
    fn write(&mut self, to: GuestAddr, bytes: &[u8]) -> Result<()>;

    /// Writes guest memory, but may defer the write until this thread next reads or runs. If a
    /// deferred write fails, the syscall at which the thread is stopped returns `EFAULT`.
    fn write_soon(&mut self, to: GuestAddr, bytes: &[u8]) -> Result<()> {
        self.write(to, bytes)
    }

    /// Completes deferred writes, and discards the prefetched argument. Until this is called, the
    /// first read of a syscall may return what an argument pointed to when the syscall was made.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// Like mincore(2): sets the lowest bit of each byte of `pages` if the corresponding page from
    /// `start` on is in RAM. `pages` is at most a page long.
    fn residency(&mut self, start: GuestAddr, pages: &mut [u8]) -> Result<()>;

    /// Atomically stores `new` if the word is `old`. Returns the word's previous value.
    fn compare_exchange(&mut self, at: GuestAddr, width: Width, old: u64, new: u64) -> Result<u64>;

    /// A new thread has [`FpState::initial`].
    fn fp_state(&mut self) -> Result<FpState>;

    fn set_fp_state(&mut self, state: &FpState) -> Result<()>;

    /// The thread's CPU-time clock. It need not start at zero.
    fn cpu_time(&mut self) -> Result<Duration>;

    /// Like [`Self::cpu_time`], but up to a millisecond behind if that is cheaper.
    fn recent_cpu_time(&mut self) -> Result<Duration> {
        self.cpu_time()
    }
}

/// The operations on a [`Context`] that other threads may use.
pub trait Interrupt: Send + Sync {
    /// Makes the current [`Context::run`] return soon, with [`Stop::Interrupted`] or any other
    /// stop. Between runs, makes the next run return at once.
    fn interrupt(&self);

    /// A number that identifies the run in progress, or `None` between runs.
    fn current_run(&self) -> Option<u64>;

    /// Like [`Context::cpu_time`], but up to one host tick behind.
    fn cpu_time(&self) -> Option<Duration>;
}

/// Why guest code stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The guest ran a syscall instruction.
    Syscall,
    /// The guest made a syscall through a patched call site.
    PatchedSyscall,
    /// The guest made a syscall in an ABI other than the native one.
    ForeignSyscall,
    Fault(Fault),
    /// The guest was interrupted, or the stop was spurious.
    Interrupted,
    /// The address space was killed, by the Sentry or by the host.
    Gone,
}

/// An exception, as Linux would report it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    pub signal: Signal,
    pub code: i32,
    pub address: GuestAddr,
    pub trap: TrapInfo,
}

/// The size of an atomic word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    Bits32,
    Bits64,
}

impl Width {
    pub(crate) fn bytes(self) -> usize {
        if self == Self::Bits32 { 4 } else { 8 }
    }

    pub(crate) fn truncate(self, register: u64) -> u64 {
        if self == Self::Bits32 { u64::from(register as u32) } else { register }
    }
}

/// A change to a memory map. Ranges are whole pages within [`crate::GUEST_RANGE`].
#[derive(Clone, Copy, Debug)]
pub enum Change<'a> {
    /// Replaces whatever was there.
    Map {
        range: GuestRange,
        prot: Prot,
        source: Source<'a>,
        hints: Hints,
    },
    Unmap(GuestRange),
    Protect(GuestRange, Prot),
    /// Moves pages that lie in one mapping to `to`, which may be longer or shorter, and replaces
    /// what was there. If both ranges have the same start, grows the mapping in place into free
    /// addresses. If `from` is empty, maps the shared pages at that address a second time.
    Move {
        from: GuestRange,
        to: GuestRange,
    },
    /// Drops private pages, so that they read as when first mapped.
    Discard(GuestRange),
    /// Punches a hole in the file behind a shared, writable mapping.
    Punch(GuestRange),
    /// Like `Move` between ranges of equal length, but `from` stays mapped, and reads as when it
    /// was first mapped: `MREMAP_DONTUNMAP`.
    Transfer {
        from: GuestRange,
        to: GuestRange,
    },
    /// Makes a shared mapping start at this offset in its file: remap_file_pages(2).
    Rebase(GuestRange, u64),
    /// Faults pages in, as a read or a write would. Fails with `EINVAL` before Linux 5.14.
    Populate {
        range: GuestRange,
        for_writing: bool,
    },
    /// Installs (`true`) or removes guard pages, which fault on any access and lose their contents.
    /// Fails with `EINVAL` before Linux 6.13.
    Guard(GuestRange, bool),
}

/// What backs a mapping.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// Private zeroed memory.
    Zero,
    /// A file from an offset on, copied on write.
    Private(&'a Arc<HostFile>, u64),
    Shared(&'a Arc<HostFile>, u64),
}

bitflags::bitflags! {
    /// How a mapping will be used.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Hints: u8 {
        /// Most of the mapping may never be touched, so no memory need be reserved for it.
        const SPARSE = 1;
        /// The mapping is a stack, on which huge pages would be wasted.
        const STACK = 2;
        /// The whole mapping will be touched soon.
        const POPULATE = 4;
    }
}
