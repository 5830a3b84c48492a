//! What is kept on disk about containers: a folder for each, with
//!
//! | File | Holds |
//! | --- | --- |
//! | `state.json` | A [`Record`], which is only ever replaced whole |
//! | `config.json` | The bundle's, as it was at `create` |
//! | `control` | The supervisor's socket |
//! | `notify` | The socket that the guest has as `$NOTIFY_SOCKET`, if it has one |
//!
//! A command that changes a container holds a lock on its folder. Whatever `create` makes is in the
//! record first, so that `delete` finds all of it.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use ravelin_control::{Control, VERSION};
use ravelin_sentry::GroupLimits;
use ravelin_spec::failure::{Attempt, Failure, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::bundle::Config;
use super::cgroup::Cgroup;
use super::process::{Handle, Identity, if_found, replace_file};

/// The version of [`Record`].
const FORMAT: u64 = 1;

pub struct Store(pub PathBuf);

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    format: u64,
    /// The version of the control protocol that its supervisor speaks.
    #[serde(default)]
    protocol: u32,
    pub id: String,
    pub bundle: PathBuf,
    pub rootfs: PathBuf,
    /// The time of creation, in RFC 3339 form.
    pub created: String,
    pub annotations: BTreeMap<String, String>,
    /// Whatever the stage, a container whose supervisor has gone is stopped.
    pub stage: Status,
    pub supervisor: Option<Identity>,
    pub cgroup: Option<Cgroup>,
    pub limits: GroupLimits,
    /// The process of its kernel, once that has started.
    #[serde(default)]
    pub sentry: Option<Identity>,
    /// The id of the first container of its pod, which may be this one.
    #[serde(default)]
    pub pod: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Creating,
    Created,
    Running,
    Paused,
    Stopped,
}

pub struct Container {
    folder: Folder,
    pub record: Record,
}

/// A container's folder, which may lack a record if `create` was killed.
pub struct Folder {
    path: PathBuf,
    file: File,
}

impl Store {
    fn path(&self, id: &str) -> Result<PathBuf> {
        let is_plain = id.bytes().all(|it| it.is_ascii_alphanumeric() || b"_+-.".contains(&it));
        if !is_plain || matches!(id, "" | "." | "..") || id.len() > 255 {
            return Err(Failure::new(format_args!(
                "invalid container id {id:?}: use up to 255 letters, digits, and any of _ + - ."
            )));
        }
        Ok(self.0.join(id))
    }

    pub fn check_id(&self, id: &str) -> Result<()> {
        self.path(id).map(drop)
    }

    pub fn folder(&self, id: &str) -> Result<Option<Folder>> {
        let path = self.path(id)?;
        let file = if_found(File::open(&path)).to(format_args!("open {}", path.display()))?;
        Ok(file.map(|file| Folder { file, path }))
    }

    /// Opens a container for reading. It may change meanwhile.
    pub fn open(&self, id: &str) -> Result<Container> {
        self.folder(id)?.ok_or_else(|| missing(id))?.into_container(id)
    }

    /// Opens and locks a container, so that it can be changed.
    pub fn lock(&self, id: &str) -> Result<Container> {
        let folder = self.folder(id)?.ok_or_else(|| missing(id))?;
        folder.lock()?;
        folder.into_container(id)
    }

    /// A new container, locked.
    pub fn add(
        &self,
        id: &str,
        config: &Config,
        cgroup: Cgroup,
        pod: Option<String>,
    ) -> Result<Container> {
        let (path, mut builder) = (self.path(id)?, DirBuilder::new());
        let taken = || Failure::new(format_args!("container {id} already exists"));
        let made = builder.mode(0o700).recursive(true).create(&self.0);
        made.to(format_args!("make {}", self.0.display()))?;
        match builder.recursive(false).create(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Err(taken()),
            made => made.to(format_args!("make {}", path.display()))?,
        }
        // Until the folder is locked, other commands can delete it and make their own.
        let folder = self.folder(id)?.ok_or_else(|| missing(id))?;
        folder.lock()?;
        if folder.inside("state.json").exists() {
            return Err(taken());
        }
        let record = Record {
            format: FORMAT,
            protocol: VERSION,
            id: id.into(),
            bundle: config.bundle.clone(),
            rootfs: config.rootfs.clone(),
            created: chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Nanos, true),
            annotations: config.spec.annotations().clone().into_iter().flatten().collect(),
            stage: Status::Creating,
            supervisor: None,
            cgroup: Some(cgroup),
            limits: GroupLimits::default(),
            sentry: None,
            pod,
        };
        let container = Container { folder, record };
        let copied = fs::write(container.folder.inside("config.json"), &config.text);
        let saved =
            copied.to(format_args!("write to {}", path.display())).and_then(|()| container.save());
        saved.inspect_err(|_| drop(container.folder.remove())).map(|()| container)
    }

    pub fn ids(&self) -> Result<Vec<String>> {
        let entries = if_found(fs::read_dir(&self.0)).to(format!("list {}", self.0.display()))?;
        let entries = entries.into_iter().flatten().flatten();
        let mut ids: Vec<_> = entries.flat_map(|it| it.file_name().into_string()).collect();
        ids.sort();
        Ok(ids)
    }
}

pub fn missing(id: &str) -> Failure {
    Failure::new(format_args!("container {id} does not exist"))
}

impl Folder {
    /// A path that is short enough for a socket, and that stays with this folder.
    fn inside(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.file.as_raw_fd()).into()
    }

    pub fn lock(&self) -> Result<()> {
        self.file.lock().to(format_args!("lock {}", self.path.display()))
    }

    pub fn record(&self) -> Result<Option<Record>> {
        let Some(text) = if_found(fs::read(self.inside("state.json"))).transpose() else {
            return Ok(None);
        };
        let parse = || -> io::Result<Record> {
            let value: serde_json::Value = serde_json::from_slice(&text?)?;
            match value["format"].as_u64() {
                Some(FORMAT) => Ok(serde_json::from_value(value)?),
                Some(newer) if newer > FORMAT => Err(io::Error::other("a newer Ravelin wrote it")),
                _ => Err(io::Error::other("it is not Ravelin's")),
            }
        };
        parse().map(Some).to(format_args!("read {}/state.json", self.path.display()))
    }

    pub fn into_container(self, id: &str) -> Result<Container> {
        Ok(Container { record: self.record()?.ok_or_else(|| missing(id))?, folder: self })
    }

    /// Whether the record is not even JSON. Valid JSON may be a newer release's, or another runtime's.
    pub fn is_damaged(&self) -> bool {
        fs::read(self.inside("state.json"))
            .is_ok_and(|it| serde_json::from_slice::<serde_json::Value>(&it).is_err())
    }

    fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|about| about.nlink() == 0)
    }

    /// Does nothing to a folder that is removed already, since another folder may have its name.
    pub fn remove(&self) -> Result<()> {
        if self.is_removed() {
            return Ok(());
        }
        fs::remove_dir_all(&self.path).to(format_args!("remove {}", self.path.display()))
    }
}

impl Record {
    pub fn speaks_our_protocol(&self) -> bool {
        self.protocol == VERSION
    }

    pub fn is_first_of_pod(&self) -> bool {
        self.pod.as_ref() == Some(&self.id)
    }

    pub fn alive(&self) -> Option<Handle> {
        self.supervisor?.find()
    }

    /// For the supervisor, whose copy of the record was made before the supervisor existed.
    pub fn supervised_by(&self, pid: i32) -> Self {
        Self { supervisor: Identity::of(pid), ..self.clone() }
    }

    pub fn require_cgroup(&self, action: &str) -> Result<&Cgroup> {
        let lack = || format!("cannot {action} container {}: it has no cgroup", self.id);
        self.cgroup.as_ref().ok_or_else(|| Failure::new(lack()))
    }

    /// The `State` of the specification, as hooks get it.
    pub fn state(&self, status: Status) -> serde_json::Value {
        let pid = self.supervisor.filter(|_| status != Status::Stopped).map_or(0, |it| it.pid);
        let mut state = json!({
            "ociVersion": crate::bundle::SPEC_VERSION,
            "id": self.id,
            "pid": pid,
            "status": status,
            "bundle": self.bundle.to_string_lossy(),
        });
        if !self.annotations.is_empty() {
            state["annotations"] = json!(self.annotations);
        }
        state
    }
}

impl Container {
    pub fn status(&self) -> Status {
        match (self.record.supervisor, self.record.alive()) {
            (Some(_), None) => Status::Stopped,
            _ => self.record.stage,
        }
    }

    /// Fails unless its status is one of `wanted`.
    pub fn expect(&self, action: &str, wanted: &[Status]) -> Result<()> {
        let (status, id) = (self.status(), &self.record.id);
        let cause = match status {
            _ if wanted.contains(&status) => return Ok(()),
            // containerd looks for these words.
            Status::Stopped => "container not running".into(),
            _ => format!("it is {}", status.name()),
        };
        Err(Failure::new(format_args!("cannot {action} container {id}: {cause}")))
    }

    pub fn save(&self) -> Result<()> {
        let text = serde_json::to_vec(&self.record).map_err(io::Error::from);
        text.and_then(|text| replace_file(&self.folder.inside("state.json"), &text))
            .to(format_args!("write {}/state.json", self.folder.path.display()))
    }

    pub fn config(&self) -> Result<Config> {
        Config::parse(&self.folder.inside("config.json"), &self.record.bundle)
    }

    pub fn owner(&self) -> Option<u32> {
        self.folder.file.metadata().ok().map(|about| about.uid())
    }

    /// Lets other commands change the container again.
    pub fn unlock(&self) {
        let _ = self.folder.file.unlock();
    }

    /// Locks the container, if it is not locked, and says whether it still exists.
    pub fn relock(&self) -> Result<bool> {
        self.folder.lock().map(|()| !self.folder.is_removed())
    }

    pub fn remove(self) -> Result<()> {
        self.folder.remove()
    }

    /// A path in the container's folder, which is short enough to bind a socket to, and its real path.
    pub fn paths_of(&self, name: &str) -> (PathBuf, PathBuf) {
        (self.folder.inside(name), self.folder.path.join(name))
    }

    fn socket(&self) -> rustix::io::Result<(OwnedFd, SocketAddrUnix)> {
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        let address = SocketAddrUnix::new(self.folder.inside("control"))?;
        Ok((net::socket_with(AddressFamily::UNIX, kind, flags, None)?, address))
    }

    pub fn listen(&self) -> Result<OwnedFd> {
        let listen = |(socket, address)| {
            net::bind(&socket, &address).and_then(|()| net::listen(&socket, 1024)).map(|()| socket)
        };
        self.socket().and_then(listen).to("make the container's socket")
    }

    /// Never waits, not even for a supervisor that is frozen.
    pub fn connect(&self) -> Result<Control> {
        if !self.record.speaks_our_protocol() {
            return Err(Failure::new(format_args!(
                "cannot reach container {}: another release of Ravelin runs it; restart it",
                self.record.id
            )));
        }
        let connect =
            |(socket, address)| net::connect(&socket, &address).map(|()| Control::from(socket));
        match self.socket().and_then(connect) {
            Err(rustix::io::Errno::CONNREFUSED) => Err(Failure::new("container not running")),
            connected => connected.to(format_args!("reach container {}", self.record.id)),
        }
    }
}

impl Status {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}
