//! Making a stub fork, or add a thread.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ravelin_abi::{Errno, Result};

use super::channel::Channel;
use super::context::{MailboxContext, StubState};
use super::protocol::{self, Order, SLOT_LEN};
use super::supervisor::{Permit, Thread};
use super::unregistered;
use crate::stub::{HostCall, HostProcess, Space};

/// How often a `clone` is ordered again because the host has restarted it.
const MOST_RESTARTS: usize = 16;

impl MailboxContext {
    pub fn fork_stub(&mut self) -> Result<Self> {
        self.repeat_if_restarted(Self::try_fork)
    }

    pub fn add_thread(&mut self) -> Result<Self> {
        self.channel.flush()?;
        match self.space.platform.idle.take() {
            Some(idle) => {
                Self::new(Channel::new(self.channel.shared.clone(), idle), self.space.clone())
            }
            None => self.repeat_if_restarted(Self::try_thread),
        }
    }

    /// The host restarts a `clone` that a freezer or a `SIGSTOP` interrupts, and the permit is spent
    /// by then. The supervisor cannot tell that from a second `clone`, so it refuses.
    fn repeat_if_restarted(&mut self, attempt: fn(&mut Self) -> Result<Self>) -> Result<Self> {
        for _ in 0..MOST_RESTARTS {
            let child = attempt(self);
            let was_restarted =
                self.channel.thread.has_repeated_clone.swap(false, Ordering::SeqCst);
            if child.is_ok() || !was_restarted {
                return child;
            }
        }
        Err(Errno::EAGAIN)
    }

    fn try_fork(&mut self) -> Result<Self> {
        let shared = &self.channel.shared;
        let process = HostProcess::new(None, shared.procfs.clone());
        let child = Thread::first(process.clone(), &shared.mailboxes)?;
        let mailbox = child.slot.mailbox().file.clone();
        child.permits.lock().push(Permit::new(protocol::MAP_MAILBOX, Some(mailbox)));
        let space = Arc::new(Space { process, platform: StubState::default() });
        self.channel.slot().mailbox().add_user();
        let child = self.clone_as(HostCall::FORK, child, space)?;
        self.channel.slot().mailbox().remove_user();
        Ok(child)
    }

    fn try_thread(&mut self) -> Result<Self> {
        let space = self.space.clone();
        let vacant = space.platform.vacant.lock().pop();
        let child = match vacant {
            Some(old) => unregistered::await_exit(&self.channel, &old).map(|()| old.successor())?,
            None => Thread::new(&self.channel.thread.stub)?,
        };
        let call = HostCall::thread(child.slot.address(SLOT_LEN));
        self.clone_as(call, child.clone(), space).inspect_err(|_| {
            self.channel.shared.supervisor.forget(&child);
            self.space.platform.vacant.lock().push(child);
        })
    }

    /// Has the stub make the `clone` syscall `call`, and waits for `child` to check in.
    fn clone_as(
        &mut self,
        call: HostCall,
        child: Arc<Thread>,
        space: Arc<Space<StubState>>,
    ) -> Result<Self> {
        // Move the thread into its signal handler, where interrupts are blocked: the child inherits
        // the signal mask, and a signal would restart the `clone`.
        self.save_fp()?;
        let shared = self.channel.shared.clone();
        let mut channel = Channel::new(shared.clone(), child.clone());
        child.slot.set_spin_budget(self.channel.spin_budget());
        // Flush first. A deferred write may fail, which must not be mistaken for a failed `clone`.
        self.channel.flush()?;
        let created = shared.supervisor.expect(&child, |token| {
            self.channel.push_with_permit(Order::clone(call, token), Permit::new(call, None));
            self.channel.flush()?;
            if self.is_template {
                self.channel.let_stub_sleep();
            }
            channel.await_report(self.channel.spin_budget(), None).map_err(|_| Errno::EAGAIN)
        });
        // A template runs no guest code, so it hides no child. Searching would delay every
        // `execve`.
        if created.is_err() && !self.is_template {
            unregistered::kill_leftovers(&mut self.channel);
        }
        created?;
        Self::new(channel, space)
    }
}
