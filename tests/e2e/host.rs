//! A sandbox's processes, as the host sees them.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::event::{self, PollFd, PollFlags};
use rustix::process::{self, Pid, PidfdFlags, Signal};

use crate::harness::PATIENCE;

/// A host process. The descriptor makes sure that it is this one that is signalled.
pub struct Process {
    pub name: String,
    pub folder: PathBuf,
    pidfd: OwnedFd,
}

impl Process {
    /// `pid` and all its descendants, parents first.
    pub fn tree(pid: i32) -> Vec<Self> {
        let folder = PathBuf::from(format!("/proc/{pid}"));
        let found = || {
            let pidfd = process::pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
            let name = fs::read_to_string(folder.join("comm")).ok()?.trim().into();
            let threads = fs::read_dir(folder.join("task")).ok()?.flatten();
            let lists = threads.flat_map(|it| fs::read_to_string(it.path().join("children")));
            Some((Self { name, folder: folder.clone(), pidfd }, lists.collect::<String>()))
        };
        let Some((this, children)) = found() else { return Vec::new() };
        let descendants =
            children.split_whitespace().flat_map(|it| Self::tree(it.parse().unwrap()));
        [this].into_iter().chain(descendants).collect()
    }

    pub fn signal(&self, signal: Signal) {
        // It may be gone already, along with another that was killed.
        let _ = process::pidfd_send_signal(&self.pidfd, signal);
    }

    pub fn ends(&self) -> bool {
        let mut ended = [PollFd::new(&self.pidfd, PollFlags::IN)];
        event::poll(&mut ended, Some(&PATIENCE.try_into().unwrap())).unwrap() == 1
    }

    pub fn status(&self, label: &str) -> String {
        let status = fs::read_to_string(self.folder.join("status")).unwrap();
        status.lines().find_map(|line| line.strip_prefix(label)).unwrap().trim().into()
    }

    pub fn descriptors(&self) -> Vec<PathBuf> {
        fs::read_dir(self.folder.join("fd")).unwrap().map(|it| it.unwrap().path()).collect()
    }
}

pub fn named<'a>(processes: &'a [Process], name: &'a str) -> impl Iterator<Item = &'a Process> {
    processes.iter().filter(move |process| process.name == name)
}

#[track_caller]
pub fn all_end(processes: &[Process]) {
    let survivor = processes.iter().find(|process| !process.ends());
    processes.iter().for_each(|process| process.signal(Signal::KILL));
    assert_eq!(survivor.map(|process| &process.name), None);
}
