//! The host's control group that holds all of a container's processes, ours with the guest's.
//!
//! The group is a [`Folder`] in each of the host's hierarchies: one under cgroup v2, many under v1. With the
//! systemd driver, a [`Scope`] decides where those lie and is told of the limits. All else is the same.

mod limits;
mod statistics;
mod systemd;

use std::ops::Deref;
use std::path::{Component, Path};

use oci_spec::runtime::LinuxResources;
use ravelin_host::cgroup::{Folder, Group};
use ravelin_spec::failure::{Attempt, Failure, Result};
use serde::{Deserialize, Serialize};

use self::limits::Setting;
use self::systemd::Scope;
use crate::bundle::{Config, invalid};

#[derive(Clone, Serialize, Deserialize)]
pub struct Cgroup {
    /// The group has no folders until the scope, if there is one, has started.
    #[serde(flatten)]
    group: Group,
    scope: Option<Scope>,
}

impl Cgroup {
    /// The group that a container is to have. Nothing is made yet.
    pub fn for_container(
        id: &str,
        config: &Config,
        uses_systemd: bool,
        is_rootless: bool,
    ) -> Result<Self> {
        let refuse = |cause| invalid("linux.cgroupsPath", cause);
        let given = config.linux().cgroups_path().as_deref().filter(|it| *it != Path::new(""));
        // Containers of other state folders may have the same id.
        let name = format!("{id:.128}-{}", std::process::id());
        if uses_systemd {
            let path = given.map_or(format!(":ravelin:{name}"), |it| it.display().to_string());
            let scope = Scope::parse(&path, is_rootless)
                .ok_or_else(|| refuse("with --systemd-cgroup it must be SLICE:PREFIX:NAME"))?;
            return Ok(Self { group: Group::default(), scope: Some(scope) });
        }
        let path = given.map_or(format!("ravelin-{name}").into(), Path::to_path_buf);
        if path.file_name().is_none() || path.components().any(|it| it == Component::ParentDir) {
            return Err(refuse("it must name a group, and have no `..`"));
        }
        let folders = Folder::in_each_hierarchy(&path);
        // Deleting the container would kill those processes.
        if folders.iter().any(|it| !it.members().is_empty()) {
            return Err(refuse("that group already has processes"));
        }
        Ok(Self { group: Group { folders }, scope: None })
    }

    /// Makes the group, with the process `pid` in it. With `is_optional`, hierarchies that refuse are
    /// skipped, and the call fails only if all refuse.
    pub fn make(&mut self, pid: i32, is_optional: bool) -> Result<()> {
        if let Some(scope) = &self.scope {
            self.group.folders = Folder::in_each_hierarchy(&scope.start(pid)?);
        }
        let mut refusal = Failure::new("cannot make a cgroup: /sys/fs/cgroup has no hierarchy");
        let mut joined = Vec::new();
        for folder in &self.folders {
            // systemd has set up the hierarchies that it manages, with the slices above the scope.
            let is_systemds = self.scope.is_some() && folder.members().contains(&pid);
            let made =
                if is_systemds { Ok(()) } else { folder.make().and_then(|()| folder.add(pid)) };
            match made.to(format_args!("join cgroup {folder}")) {
                Ok(()) => joined.push(folder.clone()),
                Err(failure) if is_optional => {
                    let _ = folder.remove();
                    refusal = failure;
                }
                Err(failure) => return Err(failure),
            }
        }
        self.group.folders = joined;
        if self.folders.is_empty() { Err(refusal) } else { Ok(()) }
    }

    /// Changes what `resources` names, and leaves the rest.
    pub fn limit(&self, resources: &LinuxResources) -> Result<()> {
        let settings = limits::settings(self, resources)?;
        // systemd delegates the controllers that it knows, and this is not among them.
        if self.scope.is_some()
            && self.is_v2()
            && settings.iter().any(|it| it.file.starts_with("hugetlb."))
        {
            self.folders.iter().for_each(|it| it.enable("hugetlb"));
        }
        self.apply(&settings)?;
        match &self.scope {
            // systemd writes the files too, with its own rounding.
            Some(scope) => scope.adopt(self, &settings).and_then(|()| self.apply(&settings)),
            None => Ok(()),
        }
    }

    /// Some limits bound others, as memory with swap bounds memory, so the right order depends on which
    /// way they move. Hence a refused setting gets a second try, after the rest.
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

    /// Kills whatever is left in the group, and removes it.
    pub fn remove(&self) -> Result<()> {
        // A scope that did not start may have the same name as another container's scope.
        if let Some(scope) = self.scope.as_ref().filter(|_| !self.folders.is_empty()) {
            self.folders.iter().for_each(Folder::kill_members);
            let _ = self.thaw();
            scope.stop();
        }
        self.group.remove()
    }
}

impl Deref for Cgroup {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.group
    }
}

fn blame_resources(failure: Failure) -> Failure {
    Failure::new(format_args!("{} (linux.resources)", failure.message))
}

/// The number in a file, where `max` stands for the highest.
fn parse_limit(text: &str) -> Option<u64> {
    if matches!(text, "max" | "-1") { Some(u64::MAX) } else { text.parse().ok() }
}
