//! A group's folder in one hierarchy.
//!
//! Hierarchies are looked for where systemd and every engine expect them. That spares reading the
//! mount table, which on a busy node has thousands of lines.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Access, access};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

pub(super) const ROOT: &str = "/sys/fs/cgroup";

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Folder {
    mount: PathBuf,
    path: PathBuf,
    /// As `/proc/PID/cgroup` lists them, which for v2 is not at all.
    controllers: String,
}

/// The controllers of each hierarchy, and the group that a process is in there.
pub fn groups_of(process: impl Display) -> Vec<(String, PathBuf)> {
    parse_groups(&fs::read_to_string(format!("/proc/{process}/cgroup")).unwrap_or_default())
}

pub(super) fn parse_groups(text: &str) -> Vec<(String, PathBuf)> {
    let entries = text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    entries.map(|(controllers, path)| (controllers.into(), path.into())).collect()
}

fn is_group(path: &Path) -> bool {
    path.join("cgroup.procs").exists()
}

impl Folder {
    /// A relative path starts at this process's group, so that limits on the caller hold. Under v2,
    /// where a group with processes can have no limited children, it starts at the parent.
    pub fn in_each_hierarchy(path: &Path) -> Vec<Self> {
        let is_v2 = is_group(Path::new(ROOT));
        let locate = |(controllers, own): (String, PathBuf)| {
            let mount = match controllers.split(',').next()? {
                "" if is_v2 => ROOT.into(),
                "" => Path::new(ROOT).join("unified"),
                _ if is_v2 => return None,
                first => Path::new(ROOT).join(first.trim_start_matches("name=")),
            };
            let start = own.parent().filter(|_| is_v2).unwrap_or(&own);
            let below = |path: &Path| mount.join(path.strip_prefix("/").unwrap_or(path));
            // Inside another container, the mount may show that container's group and nothing above.
            let is_shown = !start.starts_with("/..") && is_group(&below(start));
            let path = if is_shown { below(&start.join(path)) } else { below(path) };
            is_group(&mount).then_some(Self { mount, path, controllers })
        };
        groups_of("self").into_iter().filter_map(locate).collect()
    }

    pub fn is_only_hierarchy(&self) -> bool {
        self.mount == Path::new(ROOT)
    }

    /// The v2 hierarchy of a hybrid host has only the core's files.
    pub fn serves(&self, controller: &str) -> bool {
        match self.controllers.as_str() {
            "" => self.is_only_hierarchy() || controller == "cgroup",
            listed => listed.split(',').any(|it| it == controller),
        }
    }

    pub fn has(&self, file: &str) -> bool {
        !file.contains('/') && self.path.join(file).exists()
    }

    pub fn read(&self, file: &str) -> io::Result<String> {
        read(&self.path, file)
    }

    pub fn write(&self, file: &str, value: &str) -> io::Result<()> {
        write(&self.path, file, value)
    }

    pub fn can_be_made(&self) -> bool {
        self.path.parent().is_some_and(|parent| access(parent, Access::WRITE_OK).is_ok())
    }

    /// Whether this group is a sibling of the process's own group, as under v2, and that has limits.
    pub fn escapes_own_limits(&self) -> bool {
        let is_limited = |(_, own): (String, PathBuf)| {
            let own = self.mount.join(own.strip_prefix("/").unwrap_or(&own));
            let files = ["memory.max", "memory.high", "cpu.max"];
            let mut limits = files.into_iter().flat_map(|it| read(&own, it));
            !self.path.starts_with(&own) && limits.any(|limit| !limit.starts_with("max"))
        };
        self.is_only_hierarchy() && groups_of("self").into_iter().any(is_limited)
    }

    /// Removes old siblings named `prefix*`. The host refuses to remove a group that has processes.
    pub fn remove_stale_siblings(&self, prefix: &str, age: Duration) {
        let is_stale = |entry: &fs::DirEntry| {
            let made = entry.metadata().and_then(|it| it.modified());
            entry.file_name().to_string_lossy().starts_with(prefix)
                && made.is_ok_and(|made| made.elapsed().is_ok_and(|it| it > age))
        };
        let siblings = self.path.parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
        siblings.filter(is_stale).for_each(|entry| _ = fs::remove_dir(entry.path()));
    }

    /// Makes the group and its ancestors. Ancestors are never removed: other containers may need them.
    pub fn make(&self) -> io::Result<()> {
        let mut parent = self.mount.clone();
        for name in self.path.iter().skip(self.mount.iter().count()) {
            let child = parent.join(name);
            match fs::create_dir(&child) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                made => made?,
            }
            if self.is_only_hierarchy() {
                enable_controllers(&parent)?;
            } else if self.serves("cpuset") {
                // A new set is empty, and so admits no process.
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    if read(&child, file)?.is_empty() {
                        write(&child, file, &read(&parent, file)?)?;
                    }
                }
            }
            parent = child;
        }
        Ok(())
    }

    /// Under v2, has each ancestor hand this one controller down, as far as the host lets it.
    pub fn enable(&self, controller: &str) {
        let ancestors = self.path.ancestors().skip(1).take_while(|it| it.starts_with(&self.mount));
        for group in Vec::from_iter(ancestors).into_iter().rev() {
            let _ = write(group, "cgroup.subtree_control", &format!("+{controller}"));
        }
    }

    pub fn add(&self, pid: i32) -> io::Result<()> {
        self.write("cgroup.procs", &pid.to_string())
    }

    /// The processes of this group and of all groups below it.
    pub fn members(&self) -> Vec<i32> {
        let lists = subtree(&self.path).into_iter().flat_map(|it| read(&it, "cgroup.procs"));
        lists.flat_map(|list| list.lines().flat_map(str::parse).collect::<Vec<_>>()).collect()
    }

    pub fn kill_members(&self) {
        if self.write("cgroup.kill", "1").is_err() {
            for pid in self.members().into_iter().filter_map(Pid::from_raw) {
                let _ = kill_process(pid, Signal::KILL);
            }
        }
    }

    /// Succeeds if the group is gone, even if another process removed it.
    pub fn remove(&self) -> io::Result<()> {
        let remove = |path: &PathBuf| {
            fs::remove_dir(path).or_else(|error| if path.is_dir() { Err(error) } else { Ok(()) })
        };
        remove(&self.path).or_else(|_| subtree(&self.path).iter().rev().try_for_each(remove))
    }
}

impl Display for Folder {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.path.display().fmt(out)
    }
}

/// Enables all controllers that it can for the children. A limit that needs another fails later.
fn enable_controllers(group: &Path) -> io::Result<()> {
    // In a group with processes, this would make the children threaded. The root (no type) is exempt.
    if group.join("cgroup.type").exists() && !read(group, "cgroup.procs")?.is_empty() {
        return Ok(());
    }
    let enabled = read(group, "cgroup.subtree_control")?;
    for controller in read(group, "cgroup.controllers")?.split_whitespace() {
        if !enabled.split(' ').any(|it| it == controller) {
            let _ = write(group, "cgroup.subtree_control", &format!("+{controller}"));
        }
    }
    Ok(())
}

/// A group and all below it, parents first.
fn subtree(top: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(top).into_iter().flatten().flatten();
    let children = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
    [top.into()].into_iter().chain(children.flat_map(|it| subtree(&it.path()))).collect()
}

fn read(group: &Path, file: &str) -> io::Result<String> {
    fs::read_to_string(group.join(file)).map(|text| text.trim_end().into())
}

fn write(group: &Path, file: &str, value: &str) -> io::Result<()> {
    File::options().write(true).open(group.join(file))?.write_all(value.as_bytes())
}
