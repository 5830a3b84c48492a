//! The files that every control group has.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ravelin_abi::fs::Mode;
use ravelin_abi::poll::Events;
use ravelin_abi::{Errno, PAGE_SIZE, Result, Tid};

use super::Group;
use crate::CurrentTask;
use crate::snapshot::Persist;
use crate::task::Credentials;
use crate::vfs::{File, FileOps, Rendering, Shape};
use crate::wait::Watcher;

/// The controllers whose files the root has. Only `pids` can be handed down.
const CONTROLLERS: &str = "cpu memory pids";
/// All that Linux has.
const KNOWN_CONTROLLERS: [&str; 9] =
    ["cpu", "cpuset", "dmem", "hugetlb", "io", "memory", "misc", "pids", "rdma"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Persist)]
pub(super) enum Control {
    Controllers,
    Events,
    Kill,
    MaxDepth,
    MaxDescendants,
    Procs,
    Stat,
    Subtree,
    Threads,
    Type,
    PidsCurrent,
    PidsEvents,
    PidsMax,
}

impl Control {
    pub const ALL: [Self; 13] = [
        Self::Controllers,
        Self::Events,
        Self::Kill,
        Self::MaxDepth,
        Self::MaxDescendants,
        Self::Procs,
        Self::Stat,
        Self::Subtree,
        Self::Threads,
        Self::Type,
        Self::PidsCurrent,
        Self::PidsEvents,
        Self::PidsMax,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Controllers => "cgroup.controllers",
            Self::Events => "cgroup.events",
            Self::Kill => "cgroup.kill",
            Self::MaxDepth => "cgroup.max.depth",
            Self::MaxDescendants => "cgroup.max.descendants",
            Self::Procs => "cgroup.procs",
            Self::Stat => "cgroup.stat",
            Self::Subtree => "cgroup.subtree_control",
            Self::Threads => "cgroup.threads",
            Self::Type => "cgroup.type",
            Self::PidsCurrent => "pids.current",
            Self::PidsEvents => "pids.events",
            Self::PidsMax => "pids.max",
        }
    }

    pub fn mode(self) -> Mode {
        Mode::new(match self {
            Self::Controllers
            | Self::Events
            | Self::Stat
            | Self::PidsCurrent
            | Self::PidsEvents => 0o444,
            Self::Kill => 0o200,
            _ => 0o644,
        })
    }
}

#[derive(Persist)]
pub struct OpenFile {
    group: Arc<Group>,
    control: Control,
    /// A move is checked against this user, so that nobody can trick another into writing it.
    opener: Arc<Credentials>,
    /// What `cgroup.events` said when it was last read.
    was_populated: AtomicBool,
    text: Rendering,
}

fn number(text: &str) -> Result<i32> {
    text.parse().or(Err(Errno::EINVAL))
}

fn limit(text: &str) -> Result<Option<u64>> {
    (text != "max").then(|| number(text)?.try_into().or(Err(Errno::ERANGE))).transpose()
}

impl OpenFile {
    pub(super) fn open(task: &CurrentTask, group: &Arc<Group>, control: Control) -> Result<Self> {
        group.check_present()?;
        let was_populated = (control == Control::Events && group.is_populated(task)).into();
        Ok(Self {
            group: group.clone(),
            control,
            opener: task.credentials(),
            was_populated,
            text: Rendering::default(),
        })
    }

    fn render(&self, task: &CurrentTask) -> Result<String> {
        let group = &self.group;
        let show = |most: Option<u64>| most.map_or("max\n".into(), |it| format!("{it}\n"));
        Ok(match self.control {
            Control::Controllers if group.parent.is_none() => format!("{CONTROLLERS}\n"),
            Control::Controllers if group.has_pids() => "pids\n".into(),
            Control::Subtree if group.state.lock().delegates_pids => "pids\n".into(),
            Control::Controllers | Control::Subtree => String::new(),
            Control::Events => {
                let is_populated = group.is_populated(task);
                self.was_populated.store(is_populated, Relaxed);
                format!("populated {}\nfrozen 0\n", u8::from(is_populated))
            }
            Control::Kill => return Err(Errno::EINVAL),
            Control::MaxDepth => show(group.state.lock().most_depth),
            Control::MaxDescendants => show(group.state.lock().most_descendants),
            Control::Procs | Control::Threads => self.list_members(task),
            Control::Stat => {
                format!(
                    "nr_descendants {}\nnr_dying_descendants 0\n",
                    group.state.lock().descendants
                )
            }
            Control::Type => "domain\n".into(),
            Control::PidsCurrent => {
                show(Some(group.count_tasks(task, &task.kernel().tasks().read())))
            }
            Control::PidsEvents => format!("max {}\n", group.state.lock().pids.refusals),
            Control::PidsMax => show(group.state.lock().pids.most),
        })
    }

    fn list_members(&self, task: &CurrentTask) -> String {
        let members =
            Vec::from_iter(self.group.members(task, &task.kernel().tasks().read(), false).cloned());
        let ids = members.iter().flat_map(|process| match self.control {
            Control::Threads => process.threads().iter().map(|it| it.tid()).collect(),
            _ => vec![process.pid()],
        });
        let view = task.view();
        ids.filter(|&it| view.sees(it)).map(|it| format!("{}\n", view.show(it).0)).collect()
    }

    fn move_in(&self, task: &CurrentTask, file: &File, text: &str) -> Result<()> {
        let process = match number(text)? {
            ..0 => return Err(Errno::EINVAL),
            0 => task.process().clone(),
            id => task
                .kernel()
                .tasks()
                .task(task.view().resolve(Tid(id))?)
                .ok_or(Errno::ESRCH)?
                .process()
                .clone(),
        };
        let old = Group::of(task, &process);
        self.group.common_ancestor(&old).check_writer(task, &self.opener, file.inode().fs())?;
        match self.control {
            // Only a threaded group may have a part of a process.
            Control::Threads if !Arc::ptr_eq(&old, &self.group) => Err(Errno::EOPNOTSUPP),
            _ => self.group.admit(task, &process),
        }
    }

    fn change_controllers(&self, task: &CurrentTask, text: &str) -> Result<()> {
        let changes = text.split(' ').filter(|it| !it.is_empty()).map(|word| {
            let (sign, name) = word.split_at_checked(1).ok_or(Errno::EINVAL)?;
            let is_valid = matches!(sign, "+" | "-") && KNOWN_CONTROLLERS.contains(&name);
            if is_valid { Ok((sign == "+", name)) } else { Err(Errno::EINVAL) }
        });
        let is_roots =
            |name| self.group.parent.is_none() && CONTROLLERS.split(' ').any(|it| it == name);
        let changes = changes.collect::<Result<Vec<_>>>()?;
        if let Some((_, name)) = changes.iter().find(|it| it.0 && it.1 != "pids") {
            return Err(if is_roots(*name) { Errno::EOPNOTSUPP } else { Errno::ENOENT });
        }
        let last = changes.iter().rfind(|it| it.1 == "pids");
        last.map_or(Ok(()), |&(is_on, _)| self.group.delegate_pids(task, is_on))
    }
}

impl FileOps for OpenFile {
    fn shape(&self) -> Shape {
        Shape::Seekable
    }

    fn read(&self, task: &CurrentTask, _: &File, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        self.group.check_present()?;
        self.text.read(task, offset, buffer, || self.render(task).map(String::into_bytes))
    }

    fn write(&self, task: &CurrentTask, file: &File, _offset: u64, bytes: &[u8]) -> Result<usize> {
        if bytes.len() > PAGE_SIZE as usize {
            return Err(Errno::E2BIG);
        }
        self.group.check_present()?;
        let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        let text = str::from_utf8(text).or(Err(Errno::EINVAL))?.trim_ascii();
        match self.control {
            Control::Kill if number(text)? == 1 => self.group.kill(task),
            Control::Kill => return Err(Errno::ERANGE),
            Control::MaxDepth => self.group.state.lock().most_depth = limit(text)?,
            Control::MaxDescendants => self.group.state.lock().most_descendants = limit(text)?,
            Control::Procs | Control::Threads => self.move_in(task, file, text)?,
            Control::Subtree => self.change_controllers(task, text)?,
            Control::PidsMax if !self.group.has_pids() => return Err(Errno::ENODEV),
            Control::PidsMax => {
                self.group.state.lock().pids.most = limit(text).or(Err(Errno::EINVAL))?
            }
            Control::Type if text == "threaded" => return Err(Errno::EOPNOTSUPP),
            _ => return Err(Errno::EINVAL),
        }
        Ok(bytes.len())
    }

    fn can_be_polled(&self) -> bool {
        true
    }

    fn readiness(&self, task: &CurrentTask) -> Events {
        let has_news = self.group.check_present().is_err()
            || (self.control == Control::Events
                && self.group.is_populated(task) != self.was_populated.load(Relaxed));
        let news = if has_news { Events::PRI | Events::ERR } else { Events::empty() };
        Events::READABLE | Events::WRITABLE | news
    }

    fn watch(&self, _: &CurrentTask, watcher: &mut Watcher) {
        watcher.watch(&self.group.changed);
    }
}
