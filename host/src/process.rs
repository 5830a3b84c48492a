//! The launcher's children. Each is a fork: an `execve` would cost more than the rest of its start.

use std::ffi::{CStr, c_char};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{fs, io};

use libc::{c_int, c_uint};
use ravelin_spec::failure::{Attempt, Result};
use rustix::process::{self, Pid, PidfdFlags, Resource, Rlimit, Signal, WaitOptions};

use crate::log;

/// A child process, which is killed and reaped when this is dropped.
pub struct Child {
    pid: Pid,
    /// Set once the process has been reaped, after which `pid` may name some other process.
    status: Option<ExitStatus>,
    /// Whether the host gave the child the namespaces that were asked for.
    pub is_isolated: bool,
}

impl Child {
    /// Runs `role` in a copy of this process, which must have only one thread. The copy is called
    /// `name`, dies with this process, and has no environment. Its only descriptors are `keep`,
    /// standard error and the log.
    ///
    /// The child gets the first of `namespaces` that the host allows, and `role` is told if any was.
    pub fn spawn(
        name: &CStr,
        namespaces: &[c_int],
        keep: impl IntoIterator<Item = RawFd>,
        role: impl FnOnce(bool) -> Result<()>,
    ) -> io::Result<Self> {
        Self::spawn_after(|| (), name, namespaces, keep, |(), is_isolated| role(is_isolated))
    }

    /// As [`Self::spawn`], but the child first runs `prepare`, while it still has the environment and
    /// the current folder.
    pub fn spawn_after<T>(
        prepare: impl FnOnce() -> T,
        name: &CStr,
        namespaces: &[c_int],
        keep: impl IntoIterator<Item = RawFd>,
        role: impl FnOnce(T, bool) -> Result<()>,
    ) -> io::Result<Self> {
        let keep = keep.into_iter().chain(log::descriptor()).chain([libc::STDERR_FILENO]).collect();
        Self::fork(namespaces, |is_isolated| {
            let _ = rustix::thread::set_name(name);
            let prepared = prepare();
            wipe_environment();
            let detached = detach(keep).to("detach from the launcher");
            detached
                .and_then(|()| role(prepared, is_isolated))
                .map_or_else(ravelin_spec::report, |()| 0)
        })
    }

    /// A plain fork, which exits with what `role` returns and may outlive this process.
    pub fn fork(namespaces: &[c_int], role: impl FnOnce(bool) -> u8) -> io::Result<Self> {
        let refused = |error: &io::Error| tracing::info!("cannot make namespaces: {error}");
        let isolated = namespaces.iter().find_map(|&flags| fork(flags).inspect_err(refused).ok());
        if let Some(pid) = isolated.map_or_else(|| fork(0), Ok)? {
            return Ok(Self { pid, status: None, is_isolated: isolated.is_some() });
        }
        exit(role(isolated.is_some()))
    }

    /// Lets the process live on after this is dropped.
    pub fn release(self) {
        std::mem::forget(self);
    }

    pub fn id(&self) -> Pid {
        self.pid
    }

    pub fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    /// The child's id in the host's `/proc`, which differs if the launcher has its own pid namespace.
    pub fn outer_pid(&self) -> i32 {
        let from_proc = || {
            let pidfd = process::pidfd_open(self.pid, PidfdFlags::empty()).ok()?;
            let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd()));
            info.ok()?.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok())
        };
        process::getpid().is_init().then(from_proc).flatten().unwrap_or(self.pid())
    }

    pub fn kill(&self) {
        if self.status.is_none() {
            let _ = process::kill_process(self.pid, Signal::KILL);
        }
    }

    pub fn try_wait(&mut self) -> Option<ExitStatus> {
        self.wait(WaitOptions::NOHANG).ok()
    }

    /// Kills the child, unless it is exiting already, and returns its status.
    pub fn finish(&mut self) -> io::Result<ExitStatus> {
        self.kill();
        self.join()
    }

    pub fn join(&mut self) -> io::Result<ExitStatus> {
        self.wait(WaitOptions::empty())
    }

    fn wait(&mut self, options: WaitOptions) -> io::Result<ExitStatus> {
        if self.status.is_none() {
            let ended = rustix::io::retry_on_intr(|| process::waitpid(Some(self.pid), options))?;
            self.status = ended.map(|(_, status)| ExitStatus::from_raw(status.as_raw()));
        }
        self.status.ok_or(io::ErrorKind::WouldBlock.into())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

/// `rustix::process::getsid` cannot report a session whose leader is outside this pid namespace.
pub fn is_in_session(process: Pid, session: Pid) -> bool {
    let found = nix::unistd::getsid(Some(nix::unistd::Pid::from_raw(process.as_raw_pid())));
    found.is_ok_and(|it| it.as_raw() == session.as_raw_pid())
}

/// From now on a panic in any thread ends the process, even in a build that would unwind. A fork must
/// never unwind into frames that belong to its parent.
pub fn abort_on_panic() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::abort()
    }));
}

/// Ends this process at once, whatever its other threads are doing.
pub fn exit(status: u8) -> ! {
    // SAFETY: the call takes no pointers, and runs no code of ours.
    unsafe { libc::_exit(status.into()) }
}

/// The Sentry holds a descriptor for each host file that any guest process has open.
pub fn raise_descriptor_limit() {
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Gives the host back the pages that this process has freed, which the C library would keep.
pub fn release_free_memory() {
    // SAFETY: the call takes no pointers, and touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Overwrites this process's copy of the caller's environment, where secrets tend to be. The
/// process must have only one thread.
pub fn wipe_environment() {
    unsafe extern "C" {
        static mut environ: *mut *mut c_char;
    }
    // SAFETY: `environ` is null or a list of strings that ends in null. Nothing has changed it, so
    // they are the writable ones on the first stack, and no other thread is reading them.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            (*entry).write_bytes(0, CStr::from_ptr(*entry).count_bytes());
            entry = entry.add(1);
        }
        libc::clearenv();
    }
}

/// Returns the child's pid in the parent, and `None` in the child.
fn fork(namespaces: c_int) -> io::Result<Option<Pid>> {
    // SAFETY: with no new stack, this is `fork`. The process has one thread, so none of the locks
    // that the C library's wrapper would reset is held.
    match unsafe { libc::syscall(libc::SYS_clone, namespaces | libc::SIGCHLD, 0, 0, 0, 0) } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid as i32)),
    }
}

/// Cuts a new child's ties to the caller, but for dying with the launcher. Should the launcher have
/// died just before, the child finds its socket closed.
fn detach(keep: Vec<RawFd>) -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // Without a controlling terminal it gets no signals from one, and cannot type into one.
    process::setsid()?;
    process::chdir(c"/")?;
    crate::signals::unblock_all()?;
    close_all_but(keep)
}

/// For a new child, which must never return to the frames that own the other descriptors.
pub fn close_all_but(mut keep: Vec<RawFd>) -> io::Result<()> {
    keep.sort_unstable();
    let mut first = 0;
    for kept in keep.into_iter().map(RawFd::cast_unsigned).chain([c_uint::MAX]) {
        // SAFETY: what owns these descriptors lives in frames to which the child never returns.
        let close = || unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) };
        if first < kept && close() != 0 {
            return Err(io::Error::last_os_error());
        }
        first = kept.saturating_add(1);
    }
    Ok(())
}
