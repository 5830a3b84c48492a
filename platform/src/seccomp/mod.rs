//! The `seccomp` platform: guest code runs at full speed in a stub, whose filter traps its syscalls.
//!
//! - **Catch.** A syscall raises `SIGSYS` in the stub, or jumps there from a patched call site.
//! - **Answer.** The stub serves a few syscalls itself, from what the Sentry has lent it: [`shortcuts`].
//! - **Hand over.** The stub's thread and the Sentry's take turns at a [`mailbox`].
//! - **Copy.** Small buffers travel in the mailbox, and large ones by `process_vm_readv`.
//! - **Consent.** The stub makes the host syscalls that the Sentry orders, and the [`supervisor`]
//!   allows no others.
//!
//! The guest can take over its stub, so the Sentry trusts nothing that a stub reports.

mod channel;
mod clone;
mod context;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod listener;
mod mailbox;
pub mod monitor;
mod placement;
pub mod protocol;
mod shortcuts;
mod supervisor;
mod unregistered;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ravelin_abi::signal::{ActionFlags, SigAction, Signal};
use ravelin_abi::{Errno, GuestAddr, Result};

use self::context::MailboxContext;
use self::listener::Listener;
use self::mailbox::Recycled;
use self::placement::Processors;
pub use self::shortcuts::Shortcuts;
use self::supervisor::{Supervisor, Thread};
use crate::stub::boot::{Script, no_shared_memory};
use crate::stub::filter::Requests;
use crate::stub::{
    self, FAULT_SIGNALS, HostCall, HostProcess, INTERRUPT_SIGNAL, SpareCount, Templates, filter,
    layout,
};
use crate::sync::{Mutex, rank};
use crate::{Context, HostPid, Kind, Platform, ProcfsProxy, StubSource, Timekeeper, arch};

/// What all contexts share.
struct Shared {
    supervisor: Arc<Supervisor>,
    processors: Processors,
    spares: SpareCount,
    mailboxes: Recycled,
    procfs: Arc<dyn ProcfsProxy>,
    _liveness_pipe: OwnedFd,
}

impl Shared {
    fn new(supervisor: Arc<Supervisor>, procfs: Arc<dyn ProcfsProxy>, pipe: OwnedFd) -> Arc<Self> {
        let (processors, (spares, mailboxes)) = (Processors::new(), Default::default());
        Arc::new(Self { supervisor, processors, spares, mailboxes, procfs, _liveness_pipe: pipe })
    }
}

struct Seccomp {
    shared: Arc<Shared>,
    clock: Timekeeper,
    template_thread: Arc<Thread>,
    /// Set, and the supervisor's threads started, when the first address space is created.
    templates: Mutex<Option<Arc<Templates<MailboxContext>>>, { rank::FIRST_TEMPLATE }>,
}

pub fn start(procfs: Arc<dyn ProcfsProxy>) -> Result<Arc<dyn Platform>, String> {
    arch::check_mailbox_support()?;
    let booted = Script::new(layout::MAILBOX + protocol::MAILBOX_LEN as u64)
        .and_then(|script| boot(script, &[], Requests::default(), procfs));
    Ok(Arc::new(booted.map_err(|error| error.to_string())?))
}

/// Completes `script` and starts the template. Besides the usual host syscalls, stubs may make
/// `calls`, with consent, and the `ioctl`s in `requests`.
fn boot(
    mut script: Script,
    calls: &[libc::c_long],
    requests: Requests,
    procfs: Arc<dyn ProcfsProxy>,
) -> io::Result<Seccomp> {
    procfs.wants_titles().then(|| script.add_title());
    let process = HostProcess::new(None, procfs.clone());
    let thread = Thread::first(process, &Recycled::default()).map_err(no_shared_memory)?;
    let mut map = protocol::MAP_MAILBOX.args;
    map[4] = script.inherit(&thread.slot.mailbox().file)?;
    script.call("map its mailbox", libc::SYS_mmap, map);

    let flags = ActionFlags::SIGINFO
        | ActionFlags::ONSTACK
        | ActionFlags::RESTART
        | ActionFlags::NODEFER
        | ActionFlags::RESTORER;
    let (handler, mask) = (arch::stub::handler(), INTERRUPT_SIGNAL.into());
    let action = script.value(SigAction { handler, flags: flags.bits(), restorer: handler, mask });
    for signal in FAULT_SIGNALS.into_iter().chain([Signal::SIGSYS, INTERRUPT_SIGNAL]) {
        let args = [signal.number() as u64, action, 0, 8];
        script.call("catch signals", libc::SYS_rt_sigaction, args);
    }
    // Use the signal handler's mask, which every later stub inherits because it is forked there.
    script.block_signals(mask);

    let gated = [&HostCall::NUMBERS[..], &[libc::SYS_prctl], calls].concat();
    let (strict, consent) = (filter::gate_and_mailbox(&gated, requests), filter::ask_consent());
    let template = script.boot(&strict, Some(&consent), arch::stub::first_report())?;
    let listener = Listener::new(template.listener.ok_or(Errno::EBADF)?);
    let supervisor = Supervisor::new(listener, &thread, template.pid, template.group);
    let shared = Shared::new(supervisor, procfs, template.liveness_pipe);
    let templates = Mutex::new(None);
    Ok(Seccomp { shared, clock: template.clock, template_thread: thread, templates })
}

impl Seccomp {
    fn templates(&self) -> Result<Arc<Templates<MailboxContext>>> {
        Ok(match &mut *self.templates.lock() {
            Some(templates) => templates.clone(),
            none => {
                self.shared.supervisor.start()?;
                let thread = self.template_thread.clone();
                let first = MailboxContext::template(self.shared.clone(), thread)?;
                none.insert(Templates::new(first)).clone()
            }
        })
    }

    fn fresh_stub(&self) -> Result<MailboxContext> {
        self.templates()?.fork(MailboxContext::fork_stub)
    }
}

impl StubSource for Arc<Templates<MailboxContext>> {
    fn create(&self) -> Result<Box<dyn Context>> {
        Ok(Box::new(self.fork(MailboxContext::fork_stub)?))
    }
}

impl Platform for Seccomp {
    fn kind(&self) -> Kind {
        Kind::Seccomp
    }

    fn create(&self) -> Result<Box<dyn Context>> {
        Ok(Box::new(self.fresh_stub()?))
    }

    fn new_source(&self) -> Result<(Box<dyn StubSource>, HostPid)> {
        let (templates, first) = self.templates()?.copy()?;
        Ok((Box::new(templates), first))
    }

    fn clock(&self) -> &Timekeeper {
        &self.clock
    }

    fn syscall_entry(&self) -> Option<GuestAddr> {
        Some(arch::stub::entry())
    }

    fn host_syscalls(&self) -> Vec<libc::c_long> {
        let own = [
            libc::SYS_fallocate,
            libc::SYS_fcntl,
            libc::SYS_ftruncate,
            libc::SYS_futex,
            libc::SYS_getcpu,
            libc::SYS_getrandom,
            libc::SYS_ioctl,
            libc::SYS_memfd_create,
            libc::SYS_mmap,
            libc::SYS_sched_setaffinity,
            libc::SYS_sched_yield,
        ];
        [stub::HOST_SYSCALLS, &own].concat()
    }
}
