//! Pods: several containers on one kernel.
//!
//! Every process of a pod but the first namespace's process 1 is in a [`Container`], which it has from
//! its parent and never leaves. The container says which gofer and which template serve the process,
//! and what it is shown of its limits. All else that keeps containers apart is namespaces, as on Linux.
//! A pod is never saved.

mod container;
mod shared_files;

use std::sync::Arc;

use ravelin_abi::poll::Events;
use ravelin_abi::{Errno, Result};
use ravelin_platform::HostPid;
use serde::{Deserialize, Serialize};

pub use self::container::Container;
pub(crate) use self::shared_files::SharedFile;
use self::shared_files::SharedFiles;
use crate::fs::Host;
use crate::namespace::{CgroupNamespace, Header, IpcNamespace, Kind, MountNamespace, Namespaces};
use crate::net::NamedSockets;
use crate::sync::{Mutex, rank};
use crate::task::Job;
use crate::wait::{Sleeper, WaitQueue, Watcher};
use crate::{CurrentTask, GroupLimits, Kernel};

/// Whoever adds a container chooses its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContainerId(pub u64);

impl ContainerId {
    /// The container with which the kernel has booted.
    pub const FIRST: Self = Self(0);
}

/// For each kind of namespace, the container whose namespace a new one joins, or `None` for a new
/// namespace. It always has the pod's network, and mounts and control groups of its own.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sharing {
    pub pid: Option<ContainerId>,
    pub ipc: Option<ContainerId>,
    pub uts: Option<ContainerId>,
}

pub struct ContainerConfig {
    pub id: ContainerId,
    pub gofer: ravelin_gofer::Client,
    /// Connects to the host's sockets among that gofer's grants.
    pub sockets: Arc<dyn NamedSockets>,
    pub sharing: Sharing,
    /// For a new UTS namespace.
    pub hostname: Vec<u8>,
    pub limits: GroupLimits,
}

#[derive(Default)]
pub(crate) struct Pod {
    /// Oldest first.
    containers: Mutex<Vec<Arc<Container>>, { rank::CONTAINERS }>,
    departures: WaitQueue,
    files: SharedFiles,
}

impl Kernel {
    /// Makes this kernel a pod's, with its command in the first container. No guest may have run.
    pub fn start_pod(&self) {
        let first =
            Container::new(ContainerId::FIRST, self.host.clone(), self.namespaces().clone());
        let first = Arc::new(first);
        self.first_task.process().container.get_or_init(|| first.clone());
        self.pod.get_or_init(Pod::default).containers.lock().push(first);
    }

    /// Adds a container that has no mounts yet. Gives its first job, and the template from which all of
    /// its stubs will be forked. Fails with `ESRCH` if it is to share with a container that has ended.
    pub fn add_container(self: &Arc<Self>, config: ContainerConfig) -> Result<(Job, HostPid)> {
        let pod = self.pod.get().ok_or(Errno::EINVAL)?;
        let namespaces = self.kernel_task().namespaces_for(&config)?;
        let (stubs, template) = self.platform.new_source()?;
        config.gofer.share_signals(self.gofer());
        let container = Container::new(config.id, Arc::new(Host::new(config.gofer)), namespaces);
        let container =
            Arc::new(Container { stubs: Some(stubs), sockets: Some(config.sockets), ..container });
        let job = self.new_job_in(Some(&container), false)?;
        pod.containers.lock().push(container.clone());
        self.limit_container(&container, config.limits);
        Ok((job, template))
    }

    /// Forgets a container whose processes have ended, and closes the host's files that it had cached.
    pub fn remove_container(&self, container: &Arc<Container>) {
        let Some(pod) = self.pod.get() else { return };
        container.host.gofer().flush();
        container.host.release_all();
        pod.containers.lock().retain(|it| !Arc::ptr_eq(it, container));
        self.fit_to_containers();
        pod.departures.notify_all();
    }

    /// Returns once no container is left whose id `is_awaited`.
    pub fn await_containers(&self, is_awaited: impl Fn(ContainerId) -> bool) {
        let Some(pod) = self.pod.get() else { return };
        let sleeper = Arc::new(Sleeper::default());
        let mut watcher = Watcher::new(sleeper.clone(), Events::all());
        watcher.watch(&pod.departures);
        sleeper.wait_for(|| (!self.containers().iter().any(|it| is_awaited(it.id))).then_some(()));
    }

    /// Sets the limits that a container is shown. Its control group on the host enforces them.
    pub fn limit_container(&self, container: &Container, limits: GroupLimits) {
        *container.limits.lock() = limits;
        self.fit_to_containers();
    }

    /// Scales the kernel's quotas to the memory of the other containers together, and to the limits of
    /// the first, in whose control group the Sentry runs.
    fn fit_to_containers(&self) {
        let Some(containers) = self.pod.get().map(|pod| pod.containers.lock()) else { return };
        let Some((first, others)) = containers.split_first() else { return };
        let sum = others.iter().try_fold(0, |sum: u64, it| sum.checked_add(it.limits().memory?));
        let memory = sum.filter(|_| !others.is_empty()).into_iter().chain(first.limits().memory);
        self.limits().set_group(GroupLimits { memory: memory.min(), ..first.limits() });
    }

    /// Empty unless this is a pod's kernel.
    pub(crate) fn containers(&self) -> Vec<Arc<Container>> {
        self.pod.get().map(|pod| pod.containers.lock().clone()).unwrap_or_default()
    }
}

impl CurrentTask {
    fn namespaces_for(&self, config: &ContainerConfig) -> Result<Arc<Namespaces>> {
        let (kernel, users) = (self.kernel(), self.credentials().namespace.clone());
        let header = |kind| Header::new(self, kind, &users);
        let of = |id| {
            let container = kernel.containers().into_iter().find(|it| it.id == id);
            container.map(|it| it.namespaces.clone()).ok_or(Errno::ESRCH)
        };
        let (pods, Sharing { pid, ipc, uts }) = (kernel.namespaces(), config.sharing);
        let new = Namespaces {
            mount: MountNamespace::empty(self, header(Kind::Mount)?),
            cgroup: CgroupNamespace::first(header(Kind::Cgroup)?),
            pid_for_children: match pid {
                Some(id) => of(id)?.pid_for_children.clone(),
                None => self.process().pid_namespace().child(header(Kind::Pid)?)?,
            },
            ipc: match ipc {
                Some(id) => of(id)?.ipc.clone(),
                None => IpcNamespace::new(header(Kind::Ipc)?),
            },
            uts: match uts {
                Some(id) => of(id)?.uts.clone(),
                None => pods.uts.copy(header(Kind::Uts)?),
            },
            ..Namespaces::clone(pods)
        };
        uts.is_none().then(|| new.uts.set_hostname(config.hostname.clone()));
        Ok(Arc::new(new))
    }
}
