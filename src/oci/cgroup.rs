//! The host's control group that holds all of a container's processes, ours with the guest's.

use std::fmt::Display;
use std::path::{Component, PathBuf};

use libcgroups::common::{
    AnyCgroupManager, CgroupConfig, CgroupManager, ControllerOpt, FreezerState,
    create_cgroup_manager,
};
use libcgroups::stats::Stats;
use oci_spec::runtime::LinuxResources;
use serde::{Deserialize, Serialize};

use super::Runtime;
use super::bundle::{Config, invalid};
use crate::failure::{Failure, Result};

#[derive(Clone, Serialize, Deserialize)]
pub struct Cgroup {
    /// Under systemd, `SLICE:PREFIX:NAME`.
    path: PathBuf,
    uses_systemd: bool,
    name: String,
}

impl Cgroup {
    /// The one that a container is to have.
    pub fn for_container(runtime: &Runtime, id: &str, config: &Config) -> Result<Self> {
        let given = config.linux().cgroups_path().clone().filter(|it| !it.as_os_str().is_empty());
        if given.as_ref().is_some_and(|it| {
            it.file_name().is_none() || it.components().any(|it| it == Component::ParentDir)
        }) {
            return Err(invalid("linux.cgroupsPath", "it must name a group, and have no `..`"));
        }
        // Containers of other state folders may have the same id.
        let name = format!("{id:.128}-{}", std::process::id());
        let own = if runtime.uses_systemd {
            format!(":ravelin:{name}")
        } else {
            format!("/ravelin-{name}")
        };
        Ok(Self {
            path: given.unwrap_or(own.into()),
            uses_systemd: runtime.uses_systemd,
            name: id.into(),
        })
    }

    fn with<T, E: Display>(
        &self,
        action: &str,
        work: impl FnOnce(AnyCgroupManager) -> Result<T, E>,
    ) -> Result<T> {
        let fail = |cause: &dyn Display| {
            Failure::new(format_args!("cannot {action} cgroup {}: {cause}", self.path.display()))
        };
        let Self { path, uses_systemd, name } = self.clone();
        let config =
            CgroupConfig { cgroup_path: path, systemd_cgroup: uses_systemd, container_name: name };
        work(create_cgroup_manager(config).map_err(|error| fail(&error))?)
            .map_err(|error| fail(&error))
    }

    /// Makes the group if need be.
    pub fn add(&self, pid: i32) -> Result<()> {
        self.with("join", |manager| manager.add_task(cgroup_nix::unistd::Pid::from_raw(pid)))
    }

    /// For a container that may have been deleted meanwhile, whose group must not come back.
    pub fn add_if_present(&self, pid: i32) -> Result<()> {
        if self.members()?.is_empty() { Ok(()) } else { self.add(pid) }
    }

    /// How many of its processes the host has killed for want of memory.
    pub fn memory_kills(&self) -> u64 {
        let path = self.path.strip_prefix("/").unwrap_or(&self.path).display();
        let files = [format!("{path}/memory.events"), format!("memory/{path}/memory.oom_control")];
        let text: String = files
            .iter()
            .flat_map(|it| std::fs::read_to_string(format!("/sys/fs/cgroup/{it}")))
            .collect();
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
    }

    pub fn limit(&self, resources: &LinuxResources) -> Result<()> {
        let disable_oom_killer =
            resources.memory().and_then(|it| it.disable_oom_killer()) == Some(true);
        let options = ControllerOpt {
            resources,
            disable_oom_killer,
            oom_score_adj: None,
            freezer_state: None,
        };
        self.with("apply linux.resources to", |manager| manager.apply(&options))
    }

    pub fn freeze(&self) -> Result<()> {
        self.with("freeze", |manager| manager.freeze(FreezerState::Frozen))
    }

    pub fn thaw(&self) -> Result<()> {
        self.with("thaw", |manager| manager.freeze(FreezerState::Thawed))
    }

    pub fn members(&self) -> Result<Vec<i32>> {
        let pids = self.with("list", |manager| manager.get_all_pids())?;
        Ok(pids.into_iter().map(|pid| pid.as_raw()).collect())
    }

    pub fn statistics(&self) -> Result<Stats> {
        self.with("measure", |manager| manager.stats())
    }

    /// Kills whatever is left in it.
    pub fn remove(&self) -> Result<()> {
        self.with("remove", |manager| manager.remove())
    }
}
