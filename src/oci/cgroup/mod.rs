//! The host's control group that holds all of a container's processes, ours with the guest's.
//!
//! It is a [`Folder`] in each of the host's hierarchies: one under cgroup v2, many under v1. With the
//! systemd driver, a [`Scope`] decides where those lie and is told of the limits. All else is the same.

mod folder;
mod limits;
mod statistics;
mod systemd;
mod transient;

use std::io;
use std::path::{Component, Path};
use std::thread;
use std::time::{Duration, Instant};

use oci_spec::runtime::LinuxResources;
use serde::{Deserialize, Serialize};

use self::folder::Folder;
use self::limits::Setting;
use self::systemd::Scope;
pub use self::transient::Transient;
use super::Runtime;
use super::bundle::{Config, invalid};
use crate::failure::{Attempt, Failure, Result};

/// How long the host gets to freeze or empty a group, and systemd to fill one.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Serialize, Deserialize)]
pub struct Cgroup {
    /// There are none until the scope, if there is one, has started.
    folders: Vec<Folder>,
    scope: Option<Scope>,
}

impl Cgroup {
    /// The one that a container is to have. Nothing is made yet.
    pub fn for_container(runtime: &Runtime, id: &str, config: &Config) -> Result<Self> {
        let refuse = |cause| invalid("linux.cgroupsPath", cause);
        let given = config.linux().cgroups_path().as_deref().filter(|it| *it != Path::new(""));
        // Containers of other state folders may have the same id.
        let name = format!("{id:.128}-{}", std::process::id());
        if runtime.uses_systemd {
            let path = given.map_or(format!(":ravelin:{name}"), |it| it.display().to_string());
            let scope = Scope::parse(&path, runtime.is_rootless)
                .ok_or_else(|| refuse("with --systemd-cgroup it must be SLICE:PREFIX:NAME"))?;
            return Ok(Self { folders: Vec::new(), scope: Some(scope) });
        }
        let path = given.map_or(format!("ravelin-{name}").into(), Path::to_path_buf);
        if path.file_name().is_none() || path.components().any(|it| it == Component::ParentDir) {
            return Err(refuse("it must name a group, and have no `..`"));
        }
        let folders = Folder::in_each_hierarchy(&path);
        // Deleting the container would kill them.
        if folders.iter().any(|it| !it.members().is_empty()) {
            return Err(refuse("that group already has processes"));
        }
        Ok(Self { folders, scope: None })
    }

    /// Whether it is left from an earlier container, or was made ahead by an engine.
    pub fn exists(&self) -> bool {
        self.folders.iter().any(|it| it.has("cgroup.procs"))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.folders.iter().any(|folder| other.folders.contains(folder))
    }

    /// Makes the group, with this process in it. If it `is_optional`, it does without the hierarchies
    /// that refuse, and fails only if all do.
    pub fn make(&mut self, pid: i32, is_optional: bool) -> Result<()> {
        if let Some(scope) = &self.scope {
            self.folders = Folder::in_each_hierarchy(&scope.start(pid)?);
        }
        let mut refusal = Failure::new("cannot make a cgroup: /sys/fs/cgroup has no hierarchy");
        let mut joined = Vec::new();
        for folder in &self.folders {
            let made = folder.make().and_then(|()| folder.add(pid));
            match made.to(format_args!("join cgroup {folder}")) {
                Ok(()) => joined.push(folder.clone()),
                Err(failure) if is_optional => {
                    let _ = folder.remove();
                    refusal = failure;
                }
                Err(failure) => return Err(failure),
            }
        }
        self.folders = joined;
        if self.folders.is_empty() { Err(refusal) } else { Ok(()) }
    }

    /// Never makes the group, since the container may have been deleted meanwhile.
    pub fn add_if_present(&self, pid: i32) -> Result<()> {
        self.folders.iter().try_for_each(|it| it.add(pid).to(format_args!("join cgroup {it}")))
    }

    fn is_v2(&self) -> bool {
        self.folders.iter().any(Folder::is_only_hierarchy)
    }

    /// Where a file would be, going by the controller that its name starts with.
    fn folder_of(&self, file: &str) -> Option<&Folder> {
        let controller = file.split('.').next()?;
        self.folders.iter().find(|it| it.serves(controller))
    }

    fn read(&self, file: &str) -> Option<String> {
        self.folder_of(file)?.read(file).ok()
    }

    fn write(&self, file: &str, value: &str) -> Result<()> {
        let folder = self.folder_of(file).filter(|it| it.has(file));
        let lack = || io::Error::other("the host has no such control, or has not delegated it");
        folder
            .map_or_else(|| Err(lack()), |it| it.write(file, value))
            .to(format_args!("set the cgroup's {file} to {value:?}"))
    }

    /// Changes what `resources` names, and leaves the rest.
    pub fn limit(&self, resources: &LinuxResources) -> Result<()> {
        let settings = limits::settings(self, resources)?;
        self.apply(&settings)?;
        match &self.scope {
            // It writes the files too, with its own rounding.
            Some(scope) => scope.adopt(self, &settings).and_then(|()| self.apply(&settings)),
            None => Ok(()),
        }
    }

    /// Some limits bound others, as memory with swap does memory, so the right order depends on which
    /// way they move. Hence what is refused gets a second try, after the rest.
    fn apply(&self, settings: &[Setting]) -> Result<()> {
        let write = |Setting { file, value }: &Setting| self.write(file, value);
        let refused: Vec<_> = settings.iter().filter(|it| write(it).is_err()).collect();
        refused.into_iter().try_for_each(write).map_err(blame_resources)
    }

    /// No host device is ever opened for a guest, so these rules only fence in our own processes
    /// further. They apply where that takes no more than a write: under v1, for the host's root.
    pub fn limit_devices(&self, resources: &LinuxResources) -> Result<()> {
        if self.read("devices.list").is_none() {
            return Ok(());
        }
        let write = |Setting { file, value }: &Setting| self.write(file, value);
        limits::device_rules(resources).iter().try_for_each(write).map_err(blame_resources)
    }

    pub fn freeze(&self) -> Result<()> {
        // Under v1, a process that forks meanwhile is caught only by asking again.
        let is_frozen = || {
            let state = || self.read("freezer.state").or_else(|| self.read("cgroup.events"));
            let says_so = |state: String| state.contains("FROZEN") || state.contains("frozen 1");
            self.set_frozen(true).is_ok() && state().is_some_and(says_so)
        };
        self.set_frozen(true)?;
        if comes_true(is_frozen) {
            return Ok(());
        }
        self.thaw().and(Err(Failure::new("cannot pause the container: it does not freeze")))
    }

    pub fn thaw(&self) -> Result<()> {
        self.set_frozen(false)
    }

    fn set_frozen(&self, is_frozen: bool) -> Result<()> {
        match self.read("freezer.state") {
            Some(_) => self.write("freezer.state", if is_frozen { "FROZEN" } else { "THAWED" }),
            None => self.write("cgroup.freeze", if is_frozen { "1" } else { "0" }),
        }
    }

    pub fn members(&self) -> Vec<i32> {
        self.folders.first().map(Folder::members).unwrap_or_default()
    }

    /// Kills whatever is left in it.
    pub fn remove(&self) -> Result<()> {
        for folder in &self.folders {
            // A process that has been reaped may take a moment more to leave.
            let is_gone = || match folder.remove() {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    folder.kill_members();
                    let _ = self.thaw();
                    false
                }
                _ => true,
            };
            comes_true(is_gone);
            folder.remove().to(format_args!("remove cgroup {folder}"))?;
        }
        // A scope that did not start may bear the name of another container's.
        self.scope.iter().filter(|_| !self.folders.is_empty()).for_each(Scope::stop);
        Ok(())
    }
}

fn blame_resources(failure: Failure) -> Failure {
    Failure::new(format_args!("{} (linux.resources)", failure.message))
}

/// Asks ever less often, until [`PATIENCE`] runs out.
fn comes_true(mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        thread::sleep(Duration::from_micros(100) + start.elapsed() / 8);
    }
    true
}

/// The number in a file, where `max` stands for the highest.
fn parse_limit(text: &str) -> Option<u64> {
    if matches!(text, "max" | "-1") { Some(u64::MAX) } else { text.parse().ok() }
}
