//! One container of a pod, and what a task takes from its container in place of the kernel's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ravelin_abi::Result;
use ravelin_platform::{Context, CpuTime, StubSource};

use super::ContainerId;
use crate::fs::Host;
use crate::load::Load;
use crate::namespace::Namespaces;
use crate::net::NamedSockets;
use crate::sync::Mutex;
use crate::task::{Process, Task};
use crate::{CurrentTask, GroupLimits, Kernel};

pub struct Container {
    pub(super) id: ContainerId,
    pub(crate) host: Arc<Host>,
    /// Those in which its jobs start.
    pub(crate) namespaces: Arc<Namespaces>,
    /// The first container has the kernel's stubs and sockets.
    pub(super) stubs: Option<Box<dyn StubSource>>,
    pub(crate) sockets: Option<Arc<dyn NamedSockets>>,
    pub(super) limits: Mutex<GroupLimits>,
    pub(crate) load: Mutex<Load>,
    /// What the processes that have ended used. Changed with the tree locked for writing.
    pub(crate) past_time: Mutex<CpuTime>,
    pub(crate) is_paused: AtomicBool,
    pub(super) is_closed: AtomicBool,
}

impl Container {
    pub(super) fn new(id: ContainerId, host: Arc<Host>, namespaces: Arc<Namespaces>) -> Self {
        Self {
            id,
            host,
            namespaces,
            stubs: None,
            sockets: None,
            limits: Mutex::default(),
            load: Mutex::default(),
            past_time: Mutex::default(),
            is_paused: false.into(),
            is_closed: false.into(),
        }
    }

    pub fn id(&self) -> ContainerId {
        self.id
    }

    pub(crate) fn limits(&self) -> GroupLimits {
        *self.limits.lock()
    }

    /// From now on, no job can be made in it.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }
}

impl Process {
    /// `None` outside a pod.
    pub fn container(&self) -> Option<&Arc<Container>> {
        self.container.get()
    }

    /// Outside a pod, this holds for any two processes.
    pub(crate) fn shares_container_with(&self, other: &Self) -> bool {
        self.container().map(Arc::as_ptr) == other.container().map(Arc::as_ptr)
    }
}

impl Kernel {
    /// A fresh address space for `process`, in its container's control group on the host.
    pub(crate) fn new_stub(&self, process: &Process) -> Result<Box<dyn Context>> {
        match process.container().and_then(|it| it.stubs.as_ref()) {
            Some(stubs) => stubs.create(),
            None => self.platform.create(),
        }
    }

    /// The threads of the container that `process` is in, or outside a pod all threads.
    pub(crate) fn threads_beside(&self, process: &Process) -> Vec<Arc<Task>> {
        let threads = self.tasks().threads().into_iter();
        threads.filter(|it| it.process().shares_container_with(process)).collect()
    }
}

impl CurrentTask {
    /// The host's files, as this task's own gofer serves them.
    pub(crate) fn host(&self) -> &Arc<Host> {
        self.process().container().map_or(&self.kernel().host, |it| &it.host)
    }

    /// The limits that this task is shown as its control group's.
    pub(crate) fn shown_limits(&self) -> GroupLimits {
        let of_sandbox = || self.kernel().limits().shown_group();
        self.process().container().map_or_else(of_sandbox, |it| it.limits())
    }

    /// Bytes of RAM, as this task is told.
    pub fn total_memory(&self) -> u64 {
        let (limits, host) = (self.kernel().limits(), self.kernel().machine().memory);
        match self.process().container() {
            Some(container) => container.limits().memory.map_or(host, |limit| limit.min(host)),
            None => limits.memory(),
        }
    }

    /// How many threads and zombies this task's container has, or else the sandbox.
    pub(crate) fn shown_task_count(&self) -> u64 {
        match self.process().container() {
            Some(_) => self.kernel().threads_beside(self.process()).len() as u64,
            None => self.kernel().tasks().count(),
        }
    }
}
