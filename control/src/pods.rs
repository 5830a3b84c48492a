//! How a container that joins a pod is described to the pod's Sentry.

use std::ffi::OsString;
use std::io;

use ravelin_abi::fs::{DeviceId, FileType, MountFlags};
use ravelin_gofer::{Grant, Rights};
use ravelin_sentry::GroupLimits;
use ravelin_sentry::pod::{ContainerId, Sharing};
use ravelin_spec::{FileSystem, Mount, Node, Process, ResolvedSpec, SandboxKind, Source};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Join {
    pub id: ContainerId,
    pub sharing: Sharing,
    pub limits: GroupLimits,
    /// The host user and group that its gofer runs as.
    pub owner: (u32, u32),
    pub setup: Setup,
}

/// The part of a container's [`ResolvedSpec`] from which the Sentry sets it up.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    cwd: OsString,
    user: (u32, u32),
    hostname: String,
    domain_name: Option<String>,
    settings: Vec<(String, String)>,
    mounts: Vec<(OsString, Origin)>,
}

/// The kinds of [`Source`] that a container can have. Flags are [`MountFlags`].
#[derive(Serialize, Deserialize)]
enum Origin {
    /// The host's path is only for messages. The gofer knows the grant by its number.
    Volume(OsString, u32),
    FileSystem {
        kind: String,
        source: String,
        flags: u32,
        options: Vec<String>,
        copies_up: bool,
    },
    /// `mode` includes the type.
    Node {
        is_mounted: bool,
        mode: u32,
        device: (u32, u32),
        owner: (u32, u32),
    },
    Symlink(OsString),
    Masked,
    Frozen,
    Propagation(u32),
}

impl Setup {
    /// Fails if `spec` has a kind of mount that containers do not have.
    pub fn of(spec: &ResolvedSpec) -> io::Result<Self> {
        let mount = |it: &Mount| Some((it.path.clone().into(), Origin::of(it.source.clone())?));
        let mounts = spec.mounts.iter().map(mount).collect::<Option<_>>();
        Ok(Self {
            cwd: spec.command.cwd.clone(),
            user: (spec.command.uid, spec.command.gid),
            hostname: spec.hostname.clone(),
            domain_name: spec.domain_name.clone(),
            settings: spec.settings.clone(),
            mounts: mounts.ok_or(io::ErrorKind::Unsupported)?,
        })
    }

    pub fn into_spec(self, is_init: bool) -> ResolvedSpec {
        let Self { cwd, user: (uid, gid), hostname, domain_name, settings, mounts } = self;
        let mounts = mounts.into_iter().map(|(path, it)| Mount::new(path, it.into_source()));
        let kind = SandboxKind::Container { is_init, starts_pod: false };
        let command = Process { cwd, uid, gid, ..Process::default() };
        let bare = ResolvedSpec::container(kind, command, mounts.collect());
        ResolvedSpec { hostname, domain_name, settings, ..bare }
    }
}

impl Origin {
    fn of(source: Source) -> Option<Self> {
        let is_mounted = matches!(source, Source::MountedNode(_));
        Some(match source {
            Source::Volume(grant, flags) => Self::Volume(grant.path.into(), flags.bits()),
            Source::FileSystem(FileSystem { kind, source, flags, options, copies_up }) => {
                Self::FileSystem { kind, source, flags: flags.bits(), options, copies_up }
            }
            Source::Node(node) | Source::MountedNode(node) => Self::Node {
                is_mounted,
                mode: node.kind as u32 | node.mode,
                device: (node.device.major, node.device.minor),
                owner: (node.uid, node.gid),
            },
            Source::Symlink(target) => Self::Symlink(target.into()),
            Source::Masked => Self::Masked,
            Source::Frozen => Self::Frozen,
            Source::Propagation(flags) => Self::Propagation(flags.bits()),
            _ => return None,
        })
    }

    fn into_source(self) -> Source {
        let flags_of = MountFlags::from_bits_retain;
        match self {
            Self::Volume(host, flags) => {
                let is_read_only = flags_of(flags).contains(MountFlags::RDONLY);
                let rights = if is_read_only { Rights::Read } else { Rights::Write };
                Source::Volume(Grant::new(host, rights), flags_of(flags))
            }
            Self::FileSystem { kind, source, flags, options, copies_up } => {
                let flags = flags_of(flags);
                Source::FileSystem(FileSystem { kind, source, flags, options, copies_up })
            }
            Self::Node { is_mounted, mode, device: (major, minor), owner: (uid, gid) } => {
                let kind = FileType::from_mode(mode).unwrap_or(FileType::CharDevice);
                let device = DeviceId::new(major, minor);
                let node = Node { kind, device, mode: mode & 0o7777, uid, gid };
                if is_mounted { Source::MountedNode(node) } else { Source::Node(node) }
            }
            Self::Symlink(target) => Source::Symlink(target.into()),
            Self::Masked => Source::Masked,
            Self::Frozen => Source::Frozen,
            Self::Propagation(flags) => Source::Propagation(flags_of(flags)),
        }
    }
}
