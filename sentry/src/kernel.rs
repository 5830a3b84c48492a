//! The root of all of a sandbox's state.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ravelin_abi::{Errno, Result};
use ravelin_platform::Platform;
use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::dev::Devices;
use crate::event::Nesting;
use crate::freezer::Freezer;
use crate::fs::Host;
use crate::futex::Futexes;
use crate::ipc::Budget;
use crate::keys::Keys;
use crate::limits::{GroupLimits, Limits, ResourceKind};
use crate::load::Load;
use crate::mm::CodeCache;
use crate::namespace::{NamespaceRegistry, Namespaces, UserNamespace, View};
use crate::net::{Network, Outside};
use crate::pause::Pause;
use crate::pod::Pod;
use crate::snapshot::Persist;
use crate::statistics::Statistics;
use crate::sync::Mutex;
use crate::task::{Process, Task, Tasks, Workers};
use crate::time::{Clocks, Timers};
use crate::tunables::Tunables;
use crate::vfs::audit::Audit;
use crate::vfs::{Drivers, Vfs};
use crate::{CurrentTask, aio, dev, fs, pipe, uring};

/// Serves the syscall with the given number and arguments.
pub type SyscallHandler = fn(&CurrentTask, u32, [u64; 6]) -> Result<u64>;

const DRIVERS: Drivers = Drivers {
    file_system_types: fs::TYPES,
    check_device: crate::cgroup::check_device,
    open_device: dev::open,
    open_fifo: pipe::open_fifo,
    splice: |task, from, to, len| pipe::splice(task, from, to, len, true),
    refresh_host: |task| task.host().refresh(),
};

/// What the launcher learned about the host before the Sentry was confined.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// How many processors the sandbox may use.
    pub cpus: usize,
    /// Bytes of RAM: the host's, or its control group's. [`Limits::memory`] is the guest's share.
    pub memory: u64,
    /// The limits of the control group that Ravelin runs in.
    pub group: GroupLimits,
    /// How many tasks a sandbox has by default.
    pub tasks: u64,
    /// The host's `vm.max_map_count`, which holds for each stub.
    pub mappings: Option<u64>,
    /// How many files the Sentry may have open.
    pub descriptors: u64,
    /// The first processor's entry in the host's `/proc/cpuinfo`.
    pub cpuinfo: String,
}

pub struct KernelConfig {
    pub platform: Arc<dyn Platform>,
    pub gofer: ravelin_gofer::Client,
    pub outside: Arc<Outside>,
    pub syscalls: SyscallHandler,
    /// The operations of io_uring that stand for syscalls.
    pub ring_operations: &'static [uring::Definition],
    pub machine: Machine,
    pub hostname: Vec<u8>,
    /// Whether the command is process 1, of a pid namespace of its own.
    pub is_command_init: bool,
    /// Where decoded syscalls go, if anywhere.
    pub strace: Option<std::fs::File>,
    pub statistics: Option<Statistics>,
    pub audit: Option<Audit>,
}

#[derive(Persist)]
pub struct Kernel {
    #[persist(anew = from.blank.platform.clone())]
    pub(crate) platform: Arc<dyn Platform>,
    #[persist(anew = from.blank.syscalls)]
    pub(crate) syscalls: SyscallHandler,
    #[persist(anew = from.blank.ring_operations)]
    pub(crate) ring_operations: &'static [uring::Definition],
    #[persist(anew = from.blank.machine.clone())]
    machine: Machine,
    tunables: Tunables,
    #[persist(anew = from.blank.timers.clone())]
    timers: Timers,
    tasks: Tasks,
    /// Process 1.
    pub(crate) reaper: Arc<Process>,
    /// The first thread of the command.
    pub(crate) first_task: Arc<Task>,
    #[persist(skip)]
    pub(crate) workers: Workers,
    pub(crate) futexes: Futexes,
    #[persist(skip)]
    pub(crate) code: CodeCache,
    pub(crate) ipc_budget: Budget,
    pub(crate) keys: Keys,
    pub(crate) load: Mutex<Load>,
    vfs: Vfs,
    #[persist(anew = from.blank.host.clone())]
    pub(crate) host: Arc<Host>,
    pub(crate) aio: aio::Totals,
    pub(crate) epoll_nesting: Nesting,
    #[persist(anew = from.blank.devices.clone())]
    devices: Devices,
    network: Network,
    #[persist(skip)]
    missing_calls: Mutex<BTreeSet<u32>>,
    namespaces: Arc<Namespaces>,
    pub(crate) namespace_registry: NamespaceRegistry,
    #[persist(anew = from.blank.limits.clone())]
    limits: Arc<Limits>,
    #[persist(skip)]
    pub(crate) pause: Pause,
    #[persist(skip)]
    pub(crate) pod: OnceLock<Pod>,
    #[persist(anew = from.blank.freezer.clone())]
    pub(crate) freezer: Arc<Freezer>,
    boot_id: OnceLock<[u8; 16]>,
    #[persist(anew = from.blank.strace.take())]
    pub strace: Option<std::fs::File>,
    #[persist(anew = from.blank.statistics.take())]
    statistics: Option<Statistics>,
    #[persist(anew = from.blank.audit.take())]
    pub(crate) audit: Option<Audit>,
    /// The variables whose values the audit log masks.
    pub(crate) unlogged: Mutex<Vec<Vec<u8>>>,
}

impl Kernel {
    pub const RELEASE: &str = "6.18.0-ravelin";
    pub const VERSION: &str = concat!("#1 SMP Ravelin ", env!("CARGO_PKG_VERSION"));

    pub fn new(config: KernelConfig) -> Arc<Self> {
        Arc::new(Self::blank(config))
    }

    pub(crate) fn blank(config: KernelConfig) -> Self {
        let (limits, freezer) = (Arc::new(Limits::new(&config.machine)), Arc::<Freezer>::default());
        let tasks = Tasks::new(limits[ResourceKind::Signals].clone());
        let users = UserNamespace::first();
        let mut namespaces = Namespaces::first(&users, config.hostname, config.outside.clone());
        let first = View { pids: namespaces.pid_for_children.clone(), users };
        if config.is_command_init {
            namespaces.pid_for_children = first.pids.for_command(&first.users);
        }
        let own = View { pids: namespaces.pid_for_children.clone(), ..first.clone() };
        let (reaper, first_task) = tasks.boot(&first, &own);
        Self {
            timers: Timers::new(Clocks::new(config.platform.clone()), freezer.clone()),
            platform: config.platform,
            syscalls: config.syscalls,
            ring_operations: config.ring_operations,
            tunables: Tunables::of(&config.machine),
            machine: config.machine,
            tasks,
            reaper,
            first_task,
            workers: Workers::default(),
            futexes: Futexes::default(),
            code: CodeCache::default(),
            ipc_budget: Budget::new(limits[ResourceKind::Ipc].clone()),
            keys: Keys::default(),
            load: Mutex::default(),
            vfs: Vfs::new(DRIVERS, &limits),
            host: Arc::new(Host::new(config.gofer)),
            aio: aio::Totals::default(),
            epoll_nesting: Nesting::default(),
            devices: Devices::default(),
            network: Network::new(config.outside, &limits),
            missing_calls: Mutex::default(),
            namespaces: Arc::new(namespaces),
            namespace_registry: NamespaceRegistry::default(),
            limits,
            pause: Pause::default(),
            pod: OnceLock::new(),
            freezer,
            boot_id: OnceLock::new(),
            strace: config.strace,
            statistics: config.statistics,
            audit: config.audit,
            unlogged: Mutex::default(),
        }
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    pub fn tunables(&self) -> &Tunables {
        &self.tunables
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn clocks(&self) -> &Clocks {
        self.timers.clocks()
    }

    pub fn timers(&self) -> &Timers {
        &self.timers
    }

    pub fn tasks(&self) -> &Tasks {
        &self.tasks
    }

    pub fn vfs(&self) -> &Vfs {
        &self.vfs
    }

    pub(crate) fn gofer(&self) -> &ravelin_gofer::Client {
        self.host.gofer()
    }

    pub fn devices(&self) -> &Devices {
        &self.devices
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub fn statistics(&self) -> Option<&Statistics> {
        self.statistics.as_ref()
    }

    /// Whether to log that a guest has made this unimplemented call. Each is logged once, and only
    /// the first 1,024 are, so that no guest can flood the log.
    pub fn should_log_missing(&self, missing_call: u32) -> bool {
        let mut seen = self.missing_calls.lock();
        seen.len() < 1024 && seen.insert(missing_call)
    }

    /// The namespaces that the sandbox started with.
    pub fn namespaces(&self) -> &Arc<Namespaces> {
        &self.namespaces
    }

    /// Random bytes that identify this boot.
    pub(crate) fn boot_id(&self) -> Result<[u8; 16]> {
        if let Some(&id) = self.boot_id.get() {
            return Ok(id);
        }
        let mut fresh = [0; 16];
        self.random(&mut fresh)?;
        Ok(*self.boot_id.get_or_init(|| fresh))
    }

    pub fn uptime(&self) -> Duration {
        self.clocks().now().0
    }

    /// Fills `buffer` with the host's randomness.
    pub fn random(&self, mut buffer: &mut [u8]) -> Result<()> {
        // Not the `getrandom` crate: in a static program it opens /dev/random, which the Sentry cannot.
        while !buffer.is_empty() {
            let filled = retry_on_intr(|| getrandom(&mut *buffer, GetRandomFlags::empty()));
            buffer = &mut buffer[filled.map_err(|_| Errno::EIO)?..];
        }
        Ok(())
    }
}
