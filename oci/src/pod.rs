//! Which containers share a Sentry, as their engine's annotations say.
//!
//! A pod's *first* container, which the engines call its sandbox, has the Sentry and the network gofer.
//! Each other container has only a supervisor and a gofer, and joins the first.

use std::collections::BTreeMap;
use std::path::Path;

use oci_spec::runtime::{LinuxNamespaceType as Kind, LinuxResources};
use ravelin_control::Control;
use ravelin_sentry::pod::{ContainerId, Sharing};
use ravelin_spec::failure::Result;

use crate::bundle::{Config, invalid, namespace_identity, namespace_path};
use crate::process::Identity;
use crate::store::{Record, Status, Store};

/// The annotations for a container's type and for its pod: containerd's, and then CRI-O's.
const ANNOTATIONS: [(&str, &str); 2] = [
    ("io.kubernetes.cri.container-type", "io.kubernetes.cri.sandbox-id"),
    ("io.kubernetes.cri-o.ContainerType", "io.kubernetes.cri-o.SandboxID"),
];
/// The `cpu.shares` of all of the pod's containers together.
const POD_SHARES: &str = "io.kubernetes.cri.sandbox-cpu-shares";
const DEFAULT_SHARES: u64 = 1024;

pub enum Role {
    /// It has a Sentry that no other container can join.
    Alone,
    First,
    Joins(Pod),
}

/// A running pod, as a container that is about to join sees it.
pub struct Pod {
    /// The id of its first container.
    pub id: String,
    pub control: Control,
    pub sentry: Identity,
    pub sharing: Sharing,
}

impl Role {
    /// A container that `is_restored` brings its own kernel along.
    pub fn of(config: &Config, store: &Store, is_restored: bool) -> Result<Self> {
        let annotation = |name| config.spec.annotations().as_ref()?.get(name).map(String::as_str);
        let found = ANNOTATIONS
            .iter()
            .find_map(|&(kind, pod)| Some((kind, annotation(kind)?, annotation(pod))));
        match found {
            None | Some((_, "container", None)) => Ok(Self::Alone),
            Some((_, "sandbox" | "container", _)) if is_restored => {
                Ok(Self::apart("it is restored"))
            }
            Some((_, "sandbox", _)) => Ok(Self::First),
            Some((_, "container", Some(id))) => Self::in_pod(config, store, id),
            Some((name, other, _)) => Err(invalid(
                format_args!("annotations.{name}"),
                format_args!("{other:?} is neither \"sandbox\" nor \"container\""),
            )),
        }
    }

    fn in_pod(config: &Config, store: &Store, id: &str) -> Result<Self> {
        // CRI-O can do without a first container, and Podman does not mark its own as one.
        let first = store.folder(id)?.map(|it| it.into_container(id)).transpose()?;
        let Some(first) = first.filter(|it| is_sandbox(&it.record)) else { return Ok(Self::Alone) };
        let record = &first.record;
        let running = [Status::Created, Status::Running, Status::Paused];
        first.expect("join the pod of", &running)?;
        let can_be_joined = record.pod.as_deref() == Some(id) && record.speaks_our_protocol();
        let (Some(supervisor), Some(sentry), true) =
            (record.supervisor, record.sentry, can_be_joined)
        else {
            return Ok(Self::apart(&format!("this release did not start {id} as a pod's sandbox")));
        };
        // The pod's network gofer would take the container out of its own namespaces.
        if let Some(kind) = [Kind::Network, Kind::User]
            .into_iter()
            .find(|&it| !config.is_in_namespace_of(it, supervisor.pid))
        {
            return Ok(Self::apart(&format!("it is not in the pod's {kind} namespace")));
        }
        let owner = |kind| match config.namespace(kind) {
            Some(None) => Ok(None),
            None => Ok(Some(ContainerId::FIRST)),
            Some(Some(path)) => owner_of(path, kind, supervisor.pid).map(Some),
        };
        let sharing =
            Sharing { pid: owner(Kind::Pid)?, ipc: owner(Kind::Ipc)?, uts: owner(Kind::Uts)? };
        Ok(Self::Joins(Pod { id: id.into(), control: first.connect()?, sentry, sharing }))
    }

    fn apart(cause: &str) -> Self {
        ravelin_spec::warn(&format!("the container does not share its pod's kernel: {cause}"));
        Self::Alone
    }
}

fn is_sandbox(record: &Record) -> bool {
    ANNOTATIONS
        .iter()
        .any(|(kind, _)| record.annotations.get(*kind).is_some_and(|it| it == "sandbox"))
}

/// The container whose namespace is at `path`. Engines name it by the pid that they were given for it.
fn owner_of(path: &Path, kind: Kind, first: i32) -> Result<ContainerId> {
    let pid =
        path.strip_prefix("/proc").ok().and_then(|it| it.iter().next()?.to_str()?.parse().ok());
    let is_firsts = || namespace_identity(path) == namespace_identity(&namespace_path(first, kind));
    match pid.and_then(Identity::of) {
        Some(supervisor) if supervisor.pid != first => Ok(supervisor.container_id()),
        _ if is_firsts() => Ok(ContainerId::FIRST),
        _ => Err(invalid(
            "linux.namespaces",
            format_args!("no container of the pod has the {kind} namespace at {}", path.display()),
        )),
    }
}

/// The kubelet gives a pod's first container next to no weight. But its cgroup has the Sentry, for which
/// the other containers wait at each syscall, so it gets as much as they have together.
pub fn weigh_for_sentry(record: &Record, resources: &mut LinuxResources) {
    let cpu = resources.cpu_mut().as_mut().filter(|_| record.is_first_of_pod());
    if let Some((shares, cpu)) = cpu.and_then(|cpu| Some((cpu.shares()?, cpu))) {
        cpu.set_shares(Some(shares.max(pod_shares(&record.annotations))));
    }
}

fn pod_shares(annotations: &BTreeMap<String, String>) -> u64 {
    let shares = annotations.get(POD_SHARES).and_then(|it| it.parse().ok());
    shares.unwrap_or(0).max(DEFAULT_SHARES)
}
