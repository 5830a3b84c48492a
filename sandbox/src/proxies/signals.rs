//! The signal proxy: signals stubs for a Sentry that could otherwise signal any process of its user.
//! That is one with no pid namespace, in a Landlock domain older than version 6. Its filter then has no `kill`.
//!
//! The launcher cannot do this itself, since it stops with its job, and stopping the guest takes
//! signals. Every stub is in the Sentry's session, which no process can leave or join.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Mutex, PoisonError};

use ravelin_host::{Child, confine, is_in_session};
use ravelin_platform::{HostPid, INTERRUPT_SIGNAL};
use ravelin_spec::failure::{Attempt, Result};
use ravelin_wire::Channel;
use rustix::process::{self, Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct SignalRequest {
    process: i32,
    thread: Option<i32>,
    signal: i32,
}

/// The Sentry's end.
pub struct SignalProxy(Mutex<Channel<SignalRequest, bool>>);

/// The signal proxy's own end, until it is known whether the Sentry has got a pid namespace.
pub struct Server(Channel<bool, SignalRequest>);

/// Returns `None` if the host's Landlock scopes signals, or if the host has no Landlock: then the
/// Sentry could trace any process of its user anyway.
pub fn offer() -> Result<Option<(SignalProxy, Server)>> {
    if !confine::landlock::lets_signals_out() {
        return Ok(None);
    }
    let (sentry, server) = ravelin_host::channel()?;
    Ok(Some((SignalProxy(Mutex::new(sentry)), Server(server))))
}

impl SignalProxy {
    pub fn descriptor(&self) -> RawFd {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).as_raw_fd()
    }

    /// Says whether the signal was delivered.
    pub fn send(&self, process: HostPid, thread: Option<HostPid>, signal: i32) -> bool {
        let channel = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        channel.write(&SignalRequest { process: process.0, thread: thread.map(|it| it.0), signal });
        channel.receive() == Some(true)
    }
}

impl Server {
    pub fn start(self, sentry: Pid) -> Result<Child> {
        let serve = |_| {
            confine::signal_proxy()?;
            while let Some(request) = self.0.receive() {
                self.0.write(&request.deliver(sentry).is_some());
            }
            Ok(())
        };
        Child::spawn(c"ravelin-signals", &[], [self.0.as_raw_fd()], serve)
            .to("start the signal proxy")
    }
}

impl SignalRequest {
    fn deliver(self, session: Pid) -> Option<()> {
        let pid = Some(self.process).filter(|&pid| pid > 0).and_then(Pid::from_raw)?;
        // The pidfd is opened before the check, so a reused id cannot redirect the signal.
        let process = process::pidfd_open(pid, PidfdFlags::empty()).ok()?;
        is_in_session(pid, session).then_some(())?;
        match (self.thread, self.signal) {
            (None, libc::SIGKILL) => process::pidfd_send_signal(process, Signal::KILL).ok(),
            // A thread has no pidfd. If its id is reused just now, these two signals do no harm.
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
            SignalRequest { process: pid, thread, signal }.deliver(session).is_some()
        };
        let other_session = process::getpid();
        assert!(!sends(other_session, None, libc::SIGKILL) && !sends(other_session, Some(pid), 0));
        assert!(!sends(own_session, None, libc::SIGTERM));
        assert!(!sends(own_session, Some(pid), libc::SIGKILL));
        assert!(sends(own_session, Some(pid), 0) && sends(own_session, None, libc::SIGKILL));
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
    }
}
