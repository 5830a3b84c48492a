//! Everything that defines a sandbox, whichever front asked for it, checked against the host.

use std::env;
use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ravelin_abi::fs::{DeviceId, FileType, MountFlags};
use ravelin_gofer::{Grant, Policy, Rights, net};
use ravelin_sentry::vfs::HiddenTracked;
use serde::{Deserialize, Serialize};

use crate::failure::{Cause, Result};
use crate::image::{Digest, Image};
use crate::limits::Limits;
use crate::platform::Isolation;

/// What a launcher starts.
#[derive(Debug)]
pub struct ResolvedSpec {
    pub isolation: Isolation,
    /// The main command, or for a service, what its commands inherit. Its `cwd` is made at boot.
    pub command: Process,
    pub kind: SandboxKind,
    pub hostname: String,
    pub domain_name: Option<String>,
    /// Paths below `/proc/sys`, and what to write to each.
    pub settings: Vec<(String, String)>,
    /// In the order in which they are made. The first is at `/`.
    pub mounts: Vec<Mount>,
    /// The image that the first mount shows, if it shows one. The launcher takes it out, since no
    /// process behind a fence has its descriptors.
    pub image: Option<Arc<Image>>,
    /// The files that the mounts hide, and that git must not take for deleted.
    pub hidden_tracked: Vec<HiddenTracked>,
    /// Each `--hide`, in words that do not depend on the current folder. The grants enforce them.
    pub hide_rules: Vec<String>,
    /// The host folder whose disk takes files that are too large to keep in RAM.
    pub spill: Option<PathBuf>,
    pub network: Network,
    /// A container has no limits here: its control group is made beforehand, and can change.
    pub limits: Limits,
    pub oversight: Oversight,
    pub changes: Option<Changes>,
    /// If present, the sandbox goes on from a snapshot, and does not boot.
    pub restore: Option<Restore>,
    /// Whether all that changes in the root becomes a layer of an image.
    pub is_build_step: bool,
    pub strace: bool,
    pub stats: bool,
}

/// The host folder that keeps what the guest writes, other than through `--rw`.
#[derive(Debug)]
pub struct Changes {
    pub folder: PathBuf,
    /// The caller's current folder, which earlier runs must not have removed.
    pub start: PathBuf,
    /// The folder, open and locked, if the caller has already waited for its turn.
    pub claim: Option<File>,
}

/// A snapshot to go on from. All else in the spec holds as for a sandbox that boots.
#[derive(Debug)]
pub struct Restore {
    /// The snapshot's folder.
    pub folder: PathBuf,
    /// Gets the output of the restored commands to which no client attaches. If missing, that is dropped.
    pub log: Option<File>,
    pub processes: SavedProcesses,
}

/// What becomes of a snapshot's processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SavedProcesses {
    /// They go on. Those of a container first wait until its main command has been attached to.
    Resumed,
    /// They wait to be resumed, so that clients can first attach to the sandbox's commands.
    Paused,
    /// They are killed before any runs.
    Dropped,
}

/// Who watches over a sandbox from outside. The paths are the host's, and absolute.
#[derive(Clone, Debug, Default)]
pub struct Oversight {
    /// Whether a connection that no rule allows is put to the person at the terminal.
    pub asks: bool,
    /// The program that is asked about such a connection before the person is.
    pub hook: Option<PathBuf>,
    /// How long the person or the hook has to answer, if not the default.
    pub timeout: Option<Duration>,
    pub audit: Option<PathBuf>,
}

impl Oversight {
    pub fn needs_approval(&self) -> bool {
        self.asks || self.hook.is_some()
    }
}

/// What a sandbox is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SandboxKind {
    /// The sandbox runs one main command, as a job of the caller's shell.
    Command,
    /// The sandbox has a main command, and an engine sets its limits and supplies its whole root.
    Container {
        /// Whether the main command is process 1.
        is_init: bool,
    },
    /// The sandbox has no main command, and lasts until it is killed.
    Service {
        /// Whether the sandbox gets [the account that E2B's clients expect](crate::accounts::USER).
        has_standard_user: bool,
    },
}

/// A program to run in a sandbox, and what it inherits.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Process {
    /// The first is looked up in the `PATH` of `env`, unless it has a slash.
    pub args: Vec<Vec<u8>>,
    /// A missing `HOME` is taken from the sandbox's `/etc/passwd`.
    pub env: Vec<Vec<u8>>,
    /// The entries of `env` that the user has given, whose values the audit log masks.
    pub unlogged: Vec<Vec<u8>>,
    pub cwd: OsString,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub umask: Option<u32>,
    /// `None` gives root all, and other users none.
    pub capabilities: Option<Capabilities>,
    /// The number of a resource, with its soft and hard limits.
    pub limits: Vec<(usize, u64, u64)>,
    pub no_new_privs: bool,
    pub oom_score_adjustment: i32,
    /// The instructions of a seccomp filter.
    pub filter: Option<Vec<u64>>,
    /// A mask of the signals that start out ignored.
    pub ignored: u64,
    /// Whether its terminal is also `/dev/console`.
    pub shows_console: bool,
    /// How long the command may run before its session is killed, in a sandbox that outlasts it.
    pub timeout: Option<Duration>,
}

impl Process {
    /// Fails if neither the user nor an image has named a program.
    pub fn check_program(&self) -> Result<()> {
        match self.args.is_empty() {
            true => Err(Cause::Invalid.because(
                "there is no command to run, and no image that has one; give one after --",
            )),
            false => Ok(()),
        }
    }
}

/// The capability sets of a process before its program starts, as bit masks.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Capabilities {
    pub bounding: u64,
    pub permitted: u64,
    pub effective: u64,
    pub inheritable: u64,
    pub ambient: u64,
}

#[derive(Debug)]
pub enum Network {
    /// A loopback of its own, and these ways out and in.
    Guarded { policy: net::Policy, published: Vec<Publication> },
    /// The launcher's network namespace, as it is.
    Shared {
        /// Whether any of the guest's processes could have `CAP_NET_BIND_SERVICE`.
        binds_low_ports: bool,
    },
}

/// A port of the host that leads to one of the sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publication {
    /// The address on which the host listens.
    pub host: SocketAddr,
    /// The port inside the sandbox.
    pub guest: u16,
    /// Whether the port is one of UDP, rather than of TCP.
    #[serde(default)]
    pub is_udp: bool,
}

/// As `--publish` takes it.
impl fmt::Display for Publication {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}{}", self.host, self.guest, if self.is_udp { "/udp" } else { "" })
    }
}

/// Something that appears at a path in the sandbox.
#[derive(Clone, Debug)]
pub struct Mount {
    pub path: PathBuf,
    pub source: Source,
}

#[derive(Clone, Debug)]
pub enum Source {
    /// A host folder or file, read-only unless the grant is writable.
    Host(Grant),
    /// A host folder or file whose changes stay in the sandbox.
    CopyOnWrite(Grant, Role),
    /// The stored image that has this id. Changes stay in the sandbox. Always at `/`.
    Image(Digest),
    /// An empty file system in memory.
    Memory { mode: u32 },
    /// A plain folder, unless one is there already.
    Folder { mode: u32 },
    /// An empty file system in memory that belongs to the guest's user.
    Home,
    /// A symlink, unless something has its name already.
    Symlink(PathBuf),
    /// A file with these contents, in place of any file or symlink that has its name.
    Text(String),
    /// Like `Text`, but only if something has its name.
    Replacement(String),
    /// More text at the end of a regular file, if there is one.
    Addition(String),
    /// A section at the end of a regular file, which is made if it is missing. Unlike with `Text` and
    /// `Addition`, the guest's changes to that file are kept.
    Section(String),
    /// Devices, with `pts` and `shm` below them. Always at `/dev`.
    Dev,
    /// The sandbox's procfs.
    Proc,
    /// The sandbox's sysfs.
    Sys,
    /// A host folder or file whose owners are the guest's users, with these flags.
    Volume(Grant, MountFlags),
    /// What mount(2) would make.
    FileSystem(FileSystem),
    /// A device node or a FIFO, unless something has its name already.
    Node(Node),
    /// A device node or a FIFO, mounted over a file.
    MountedNode(Node),
    /// Whatever is there, if anything, is covered by something empty.
    Masked,
    /// Whatever is there, if anything, becomes read-only.
    Frozen,
    /// Sets the propagation type of the mount at the path.
    Propagation(MountFlags),
}

/// Why a host folder is shown copy-on-write, which decides how its changes are reviewed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// One of the host's system folders.
    System,
    /// The `--rootfs`.
    Root,
    /// The current folder, or the project around it.
    Working,
    /// A git folder of the project that lies outside the working folder.
    Git,
    /// A folder that `--cow` names.
    Chosen,
    /// Part of a toolchain in the user's home folder.
    Tool,
}

#[derive(Clone, Debug)]
pub struct FileSystem {
    pub kind: String,
    pub source: String,
    pub flags: MountFlags,
    pub options: Vec<String>,
    /// Whether the file system starts with a copy of the files that it covers.
    pub copies_up: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Node {
    pub kind: FileType,
    pub device: DeviceId,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

impl Node {
    /// A character device that everyone may use.
    pub fn character(major: u32, minor: u32) -> Self {
        let device = DeviceId::new(major, minor);
        Self { kind: FileType::CharDevice, device, mode: 0o666, uid: 0, gid: 0 }
    }
}

impl Mount {
    pub fn new(path: impl AsRef<Path>, source: Source) -> Self {
        Self { path: path.as_ref().into(), source }
    }

    pub fn grant(&self) -> Option<&Grant> {
        match &self.source {
            Source::Host(it) | Source::CopyOnWrite(it, _) | Source::Volume(it, _) => Some(it),
            _ => None,
        }
    }

    /// What a snapshot calls this mount's grant. It names nothing of the host.
    pub fn grant_name(&self) -> Option<String> {
        let kind = match &self.source {
            Source::Host(it) if it.rights == Rights::Write => "a writable host path",
            Source::Host(_) => "a read-only host path",
            Source::CopyOnWrite(..) => "a copy-on-write host path",
            Source::Volume(..) => "a volume",
            _ => return None,
        };
        Some(format!("{kind} at {}", self.path.as_os_str().as_encoded_bytes().escape_ascii()))
    }

    /// The host's name for a path of the sandbox, if this mount shows that path from the host.
    pub fn on_host(&self, guest: &Path) -> Option<PathBuf> {
        Some(self.grant()?.path.join(guest.strip_prefix(&self.path).ok()?))
    }

    pub fn grant_mut(&mut self) -> Option<&mut Grant> {
        match &mut self.source {
            Source::Host(it) | Source::CopyOnWrite(it, _) | Source::Volume(it, _) => Some(it),
            _ => None,
        }
    }
}

/// The host folder for files that are too large for RAM. `/tmp` comes last, since it is often in RAM
/// itself.
pub fn spill_folder() -> Option<PathBuf> {
    let folders = env::var_os("TMPDIR").into_iter().chain(["/var/tmp".into(), "/tmp".into()]);
    let mut folders = folders.filter_map(|folder| Path::new(&folder).canonicalize().ok());
    folders.find(|folder| rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok())
}

impl ResolvedSpec {
    /// The gofer's view. Grants are numbered in the order of their mounts.
    pub fn policy(&self) -> Policy {
        let grants = self.mounts.iter().filter_map(Mount::grant).cloned().collect();
        let image = self.image.as_ref().map(|it| it.paths());
        Policy { grants, image, spill: self.spill.clone(), sentry: None }
    }

    /// Whether the guest is given [more certificate authorities](net::trust_store) to trust.
    pub fn needs_trust_store(&self) -> bool {
        matches!(&self.network, Network::Guarded { policy, .. } if policy.needs_trust_store())
    }

    /// The id of the image that is the root.
    pub fn image_id(&self) -> Option<Digest> {
        match self.mounts.first()?.source {
            Source::Image(id) => Some(id),
            _ => None,
        }
    }
}
