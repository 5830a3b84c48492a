//! Signals stubs for a Sentry that nothing else would keep from signalling strangers: one with no
//! pid namespace, in a Landlock domain older than version 6. Its filter then has no `kill`.
//!
//! The launcher cannot do this itself, since it stops with its job, and stopping the guest takes
//! signals. Every stub is in the Sentry's session, which none can leave and no stranger can join.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Mutex, PoisonError};

use ravelin_platform::{HostPid, INTERRUPT_SIGNAL};
use rustix::process::{self, Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::process::{Child, is_in_session};
use crate::confine;
use crate::failure::{Attempt, Result};

#[derive(Serialize, Deserialize)]
pub struct Parcel {
    process: i32,
    thread: Option<i32>,
    signal: i32,
}

/// The Sentry's end.
pub struct Courier(Mutex<Channel<Parcel, bool>>);

/// The courier's own end, until it is known whether the Sentry has got a pid namespace.
pub struct Counter(Channel<bool, Parcel>);

/// Gives nothing on hosts whose Landlock holds signals back, or that have none: there the Sentry
/// could as well trace a stranger.
pub fn offer() -> Result<Option<(Courier, Counter)>> {
    if !confine::landlock::lets_signals_out() {
        return Ok(None);
    }
    let (sentry, counter) = Channel::pair()?;
    Ok(Some((Courier(Mutex::new(sentry)), Counter(counter))))
}

impl Courier {
    pub fn descriptor(&self) -> RawFd {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).as_fd().as_raw_fd()
    }

    /// Says whether it has arrived.
    pub fn send(&self, process: HostPid, thread: Option<HostPid>, signal: i32) -> bool {
        let channel = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        channel.write(&Parcel { process: process.0, thread: thread.map(|it| it.0), signal });
        channel.receive() == Some(true)
    }
}

impl Counter {
    /// Starts the courier, which gets the descriptors in `reports`.
    pub fn open(self, sentry: Pid, reports: impl Iterator<Item = RawFd>) -> Result<Child> {
        let keep = reports.chain([self.0.as_fd().as_raw_fd()]).collect();
        let serve = |_| {
            let _ = rustix::thread::set_name(c"ravelin-courier");
            super::wipe_environment();
            if let Err(failure) = confine::courier() {
                return crate::report(failure);
            }
            while let Some(parcel) = self.0.receive() {
                self.0.write(&parcel.deliver(sentry).is_some());
            }
            0
        };
        Child::spawn(&[], keep, serve).to("start the courier")
    }
}

impl Parcel {
    fn deliver(self, session: Pid) -> Option<()> {
        let pid = Some(self.process).filter(|&pid| pid > 0).and_then(Pid::from_raw)?;
        // Opened before the check, this cannot come to name a stranger.
        let process = process::pidfd_open(pid, PidfdFlags::empty()).ok()?;
        is_in_session(pid, session).then_some(())?;
        match (self.thread, self.signal) {
            (None, libc::SIGKILL) => process::pidfd_send_signal(process, Signal::KILL).ok(),
            // A thread has only its id. Should that be reused just now, these two do no harm.
            (Some(thread), signal) if [0, INTERRUPT_SIGNAL.number()].contains(&signal) => {
                // SAFETY: the call takes no pointers.
                (unsafe { libc::tgkill(self.process, thread, signal) } == 0).then_some(())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn only_the_sentrys_session_is_signalled_and_only_with_what_stubs_need() {
        let mut cat = Command::new("cat");
        // SAFETY: the call is safe between a fork and an exec.
        unsafe { cat.pre_exec(|| Ok(process::setsid().map(drop)?)) };
        let mut child = cat.stdin(Stdio::piped()).spawn().unwrap();
        let (pid, own_session) = (child.id() as i32, Pid::from_child(&child));
        let sends = |session, thread, signal| {
            Parcel { process: pid, thread, signal }.deliver(session).is_some()
        };
        let other_session = process::getpid();
        assert!(!sends(other_session, None, libc::SIGKILL) && !sends(other_session, Some(pid), 0));
        assert!(!sends(own_session, None, libc::SIGTERM));
        assert!(!sends(own_session, Some(pid), libc::SIGKILL));
        assert!(sends(own_session, Some(pid), 0) && sends(own_session, None, libc::SIGKILL));
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
    }
}
