//! Finds the processes and threads that a stub has created with consent, but has kept from checking
//! in or from exiting.
//!
//! Such tasks can make no host syscall, but no limit would count them and nothing would end them. A
//! stub that reports a failed `clone` may be lying, so after each failure the Sentry asks the host
//! which tasks really exist.

use std::thread;
use std::time::Duration;

use ravelin_abi::Result;
use ravelin_abi::time::Timespec;
use zerocopy::IntoBytes;

use super::channel::{Channel, DEADLINE};
use super::supervisor::Thread;
use crate::stub::HostCall;
use crate::sync::assert_may_sleep;

/// KVM adds a thread of its own to a monitor.
const HOSTS_OWN_THREADS: usize = 1;

/// Kills whatever a `clone` by `parent` has left behind. Call it if no child has checked in.
pub fn kill_leftovers(parent: &mut Channel) {
    let (shared, thread) = (parent.shared.clone(), parent.thread.clone());
    let (supervisor, process) = (&shared.supervisor, &thread.stub.process);
    // The `clone` may still be in progress. It is over once its thread has made another syscall, or
    // has died.
    let calls = thread.calls();
    let _ = parent.ask(Timespec::default().as_mut_bytes(), HostCall::thread_time);
    if thread.calls() == calls {
        if !parent.slot().mailbox().is_closed() {
            parent.kill_for_bad_report();
        }
        wait_while(|| process.pid().is_some());
    }

    // Read the host's count first, so that a thread which starts between the two reads already has
    // its slot counted.
    if process.thread_count() > Some(thread.slot.mailbox().slot_count() + HOSTS_OWN_THREADS) {
        parent.kill_with_reason("its stub has threads that have not checked in".into());
    }
    // Some of these processes may be children of other stubs, and about to check in.
    let mut lists = supervisor.stubs().into_iter().map(|member| shared.procfs.group(member));
    let mut unknown = lists.find(|list| !list.is_empty()).unwrap_or_default();
    let forks = supervisor.expected();
    wait_while(|| {
        unknown.retain(|&id| !supervisor.knows(id));
        !unknown.is_empty() && supervisor.expected().iter().any(|token| forks.contains(token))
    });
    unknown.into_iter().for_each(|id| supervisor.kill_unregistered(id));
}

/// Waits until the host thread of `old`, which was ordered to exit, no longer exists.
pub fn await_exit(waiter: &Channel, old: &Thread) -> Result<()> {
    let Some(&id) = old.id.get() else { return Ok(()) };
    let mut tries_left = DEADLINE.as_millis();
    wait_while(|| {
        tries_left -= 1;
        // The host may already have given the id to a newer thread.
        let is_there = old.stub.process.signal_thread(id, 0)
            && !waiter.shared.supervisor.has_thread(&old.stub, id);
        is_there && tries_left > 0
    });
    match tries_left {
        0 => Err(waiter.kill_with_reason("its stub keeps a thread that should have ended".into())),
        _ => Ok(()),
    }
}

fn wait_while(mut condition: impl FnMut() -> bool) {
    assert_may_sleep();
    while condition() {
        thread::park_timeout(Duration::from_millis(1));
    }
}
