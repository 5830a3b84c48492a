//! Everything that defines a sandbox, whichever front end asked for it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use ravelin_gofer::{Grant, Policy, net};
use ravelin_sentry::task::Init;

#[derive(Debug)]
pub struct SandboxSpec {
    /// `None` takes the best that works.
    pub platform: Option<ravelin_platform::Kind>,
    pub command: Init,
    /// Made if it is missing.
    pub cwd: PathBuf,
    pub hostname: String,
    /// In the order in which they are made. The first is at `/`.
    pub mounts: Vec<Mount>,
    /// The host folder whose disk takes files that are too large to keep in RAM.
    pub spill: Option<PathBuf>,
    pub network: Network,
    pub strace: bool,
    /// Whether to run even if the host cannot keep the Sentry from its other processes.
    pub allow_weak_confinement: bool,
}

#[derive(Debug, Default)]
pub struct Network {
    pub policy: net::Policy,
    pub published: Vec<Publication>,
}

/// A TCP port of the host that leads to one of the sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publication {
    pub host: SocketAddr,
    pub guest: u16,
}

/// Something that appears at a path in the sandbox.
#[derive(Debug)]
pub struct Mount {
    pub path: PathBuf,
    pub source: Source,
}

#[derive(Debug)]
pub enum Source {
    /// A host folder or file, read-only unless the grant is writable.
    Host(Grant),
    /// A host folder or file whose changes stay in the sandbox.
    CopyOnWrite(Grant),
    /// An empty file system in memory.
    Memory {
        mode: u32,
    },
    /// A plain folder, unless one is there already.
    Folder {
        mode: u32,
    },
    /// An empty file system in memory that belongs to the guest's user.
    Home,
    /// A symlink, unless something has its name already.
    Symlink(PathBuf),
    /// A file with these contents, in place of any file or symlink that has its name.
    Text(String),
    /// The same, but only if something has its name.
    Replacement(String),
    /// More text at the end of a regular file, if there is one.
    Addition(String),
    /// Devices, with `pts` and `shm` below them. Always at `/dev`.
    Dev,
    Proc,
    Sys,
}

impl Mount {
    pub fn new(path: impl AsRef<Path>, source: Source) -> Self {
        Self { path: path.as_ref().into(), source }
    }

    pub fn grant(&self) -> Option<&Grant> {
        match &self.source {
            Source::Host(grant) | Source::CopyOnWrite(grant) => Some(grant),
            _ => None,
        }
    }

    pub fn grant_mut(&mut self) -> Option<&mut Grant> {
        match &mut self.source {
            Source::Host(grant) | Source::CopyOnWrite(grant) => Some(grant),
            _ => None,
        }
    }
}

impl SandboxSpec {
    /// The gofer's view. Grants are numbered in the order of their mounts.
    pub fn policy(&self) -> Policy {
        let grants = self.mounts.iter().filter_map(Mount::grant).cloned().collect();
        Policy { grants, spill: self.spill.clone() }
    }
}
