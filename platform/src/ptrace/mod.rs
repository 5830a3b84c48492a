//! The `ptrace` platform: the plain, portable reference.
//!
//! Guest code runs under `PTRACE_SYSEMU`, so none of its syscalls reaches the host. The Sentry
//! changes the memory map by injecting host syscalls, and a seccomp filter backs up both
//! mechanisms. Only the tracing thread can control a tracee, so a new host thread stays *parked*
//! (untraced, paused in the stub's own code) until the Sentry thread that will serve it first uses
//! it.

mod context;
mod handover;
mod tracee;

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;

use ravelin_abi::signal::SigSet;
use ravelin_abi::{Errno, PAGE_SIZE, Result};

use self::context::{StubState, TracedContext};
use self::handover::Handover;
use crate::stub::boot::Script;
use crate::stub::{
    self, HostCall, HostProcess, Space, SpareCount, Template, Templates, fd, filter, layout,
};
use crate::{Context, HostPid, Kind, Platform, ProcfsProxy, StubSource, Timekeeper, arch};

/// What all contexts share.
struct Shared {
    handover: Handover,
    spares: SpareCount,
    procfs: Arc<dyn ProcfsProxy>,
    _liveness_pipe: OwnedFd,
}

struct Ptrace {
    shared: Arc<Shared>,
    clock: Timekeeper,
    templates: Arc<Templates<ParkedStub>>,
}

/// A template stub. It is traced only while a Sentry thread is using it.
struct ParkedStub {
    pid: HostPid,
    space: Arc<Space<StubState>>,
    shared: Arc<Shared>,
}

pub fn start(procfs: Arc<dyn ProcfsProxy>) -> Result<Arc<dyn Platform>, String> {
    let (template, clock) = boot(procfs).map_err(|error| error.to_string())?;
    let traced = template.traced(|context| context.tracee()?.run_until_parked());
    traced.map_err(|errno| match errno {
        Errno::ESRCH => "the stub was killed".into(),
        _ => format!("cannot trace a child process: {errno}"),
    })?;
    let shared = template.shared.clone();
    Ok(Arc::new(Ptrace { shared, clock, templates: Templates::new(template) }))
}

fn boot(procfs: Arc<dyn ProcfsProxy>) -> io::Result<(ParkedStub, Timekeeper)> {
    let handover = Handover::new()?;
    let mut script = Script::new(layout::TITLE + PAGE_SIZE)?;
    procfs.wants_titles().then(|| script.add_title());
    let socket = script.inherit(handover.stubs_end())?;
    script.call("move a descriptor", libc::SYS_dup2, [socket, fd::HANDOVER]);
    let prot = (libc::PROT_READ | libc::PROT_WRITE) as u64;
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED) as u64;
    script.call("map a page", libc::SYS_mmap, [layout::SCRATCH.0, PAGE_SIZE, prot, flags]);
    script.block_signals(SigSet::EMPTY);

    let own = [libc::SYS_close, libc::SYS_exit, libc::SYS_recvmsg, libc::SYS_pause];
    let filter = filter::gate_only(&[&HostCall::NUMBERS[..], &own].concat());
    let template = script.boot(&filter, None, arch::stub::park())?;
    let (spares, _liveness_pipe) = (SpareCount::default(), template.liveness_pipe);
    let shared = Arc::new(Shared { handover, spares, procfs, _liveness_pipe });
    Ok((ParkedStub::new(template.pid, shared), template.clock))
}

impl ParkedStub {
    fn new(pid: HostPid, shared: Arc<Shared>) -> Self {
        Self { pid, space: StubState::space(pid, &shared), shared }
    }

    fn traced<T>(&self, action: impl FnOnce(&mut TracedContext) -> T) -> T {
        let done =
            action(&mut TracedContext::new(self.pid, self.space.clone(), self.shared.clone()));
        // Dropping the context put the template's only thread in the spare list. Take it out again.
        self.space.platform.take_idle();
        done
    }
}

impl Template for ParkedStub {
    fn copy(&mut self) -> Result<Self> {
        Ok(Self::new(self.traced(TracedContext::fork_process)?, self.shared.clone()))
    }

    fn process(&self) -> &Arc<HostProcess> {
        &self.space.process
    }
}

impl StubSource for Arc<Templates<ParkedStub>> {
    fn create(&self) -> Result<Box<dyn Context>> {
        self.fork(|template| template.traced(TracedContext::fork))
    }
}

impl Platform for Ptrace {
    fn kind(&self) -> Kind {
        Kind::Ptrace
    }

    fn create(&self) -> Result<Box<dyn Context>> {
        self.templates.create()
    }

    fn new_source(&self) -> Result<(Box<dyn StubSource>, HostPid)> {
        let (templates, first) = self.templates.copy()?;
        Ok((Box::new(templates), first))
    }

    fn clock(&self) -> &Timekeeper {
        &self.clock
    }

    fn host_syscalls(&self) -> Vec<libc::c_long> {
        [stub::HOST_SYSCALLS, &[libc::SYS_ptrace, libc::SYS_read, libc::SYS_sendmsg]].concat()
    }

    fn handover_socket(&self) -> Option<RawFd> {
        Some(self.shared.handover.sentrys_end())
    }
}
