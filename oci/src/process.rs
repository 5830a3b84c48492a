//! Host processes: finding those that are not children, pid files, titles and inherited descriptors.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use ravelin_host::{close_all_but, log};
use ravelin_sentry::pod::ContainerId;
use ravelin_spec::failure::{Attempt, Result};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

/// Names one process, even once its id has gone to another.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Identity {
    pub pid: i32,
    /// In ticks since the host started.
    started: u64,
}

/// A process that had not exited when this was made.
pub struct Handle(OwnedFd);

/// The field of `/proc/PID/stat` that proc_pid_stat(5) gives this number.
fn stat_field(process: &str, number: usize) -> Option<u64> {
    let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse().ok()
}

impl Identity {
    pub fn of(pid: i32) -> Option<Self> {
        Some(Self { pid, started: stat_field(&pid.to_string(), 22)? })
    }

    pub fn find(self) -> Option<Handle> {
        let handle = Handle(pidfd_open(Pid::from_raw(self.pid)?, PidfdFlags::empty()).ok()?);
        let is_same = Self::of(self.pid)?.started == self.started;
        (is_same && !handle.ends_within(Duration::ZERO)).then_some(handle)
    }

    /// What the Sentry of a pod calls the container of this supervisor. A pid has at most 22 bits.
    pub fn container_id(self) -> ContainerId {
        ContainerId(self.started << 22 | self.pid as u64)
    }

    /// The process's id, and the ids of all its descendants.
    pub fn family(self) -> Vec<i32> {
        let (mut family, mut next) = (vec![self.pid], 0);
        while let Some(pid) = family.get(next) {
            let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            let lists: String =
                threads.flat_map(|it| fs::read_to_string(it.path().join("children"))).collect();
            family.extend(lists.split_whitespace().flat_map(str::parse::<i32>));
            next += 1;
        }
        family
    }

    /// If `pid` is a child of this process, its id in its own pid namespace.
    pub fn inner_id_of_child(self, pid: i32) -> Option<i32> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let last = |label| {
            let line = status.lines().find_map(|line| line.strip_prefix(label))?;
            line.split_whitespace().next_back()?.parse().ok()
        };
        last("NSpid:").filter(|_| last("PPid:") == Some(self.pid))
    }
}

impl Handle {
    pub fn of_child(child: &std::process::Child) -> Option<Self> {
        pidfd_open(Pid::from_child(child), PidfdFlags::empty()).ok().map(Self)
    }

    pub fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.0, signal);
    }

    pub fn ends_within(&self, timeout: Duration) -> bool {
        ravelin_wire::is_readable(&self.0, Some(timeout))
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// In a new child, closes all descriptors but `own`, `files`, the standard streams and the log.
pub fn close_inherited<'a>(
    own: impl IntoIterator<Item = BorrowedFd<'a>>,
    files: &'a [OwnedFd],
) -> io::Result<()> {
    let kept = own.into_iter().chain(files.iter().map(AsFd::as_fd)).map(|fd| fd.as_raw_fd());
    close_all_but(kept.chain(0..3).chain(log::descriptor()).collect())
}
/// An engine must find the file whole, with no newline, or not at all.
pub fn write_pid_file(path: &Path, pid: i32) -> Result<()> {
    replace_file(path, pid.to_string().as_bytes())
        .to(format_args!("write the pid file {}", path.display()))
}

/// Gives this process the command line of the job that it represents, cut to the length of its own
/// command line, for `ps` and `docker top` to show.
pub fn take_title(args: &[Vec<u8>]) {
    let write = || {
        let [start, end] = [48, 49].map(|field| stat_field("self", field));
        let (start, end) = start.zip(end).ok_or(io::ErrorKind::NotFound)?;
        let mut title = args.join(&0);
        title.resize((end - start).saturating_sub(1) as usize, 0);
        File::options().write(true).open("/proc/self/mem")?.write_all_at(&title, start)
    };
    let _: io::Result<()> = write();
}

/// Turns "not found" into `None`.
pub fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
/// Replaces a file atomically: readers find the old contents or the new.
pub fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    let name = path.file_name().ok_or(io::ErrorKind::InvalidInput)?.display();
    let partial = path.with_file_name(format!(".{name}.{}", std::process::id()));
    let written = fs::write(&partial, contents).and_then(|()| match fs::metadata(path) {
        Ok(old) => fs::set_permissions(&partial, old.permissions()),
        Err(_) => Ok(()),
    });
    let renamed = written.and_then(|()| fs::rename(&partial, path));
    renamed.inspect_err(|_| _ = fs::remove_file(&partial))
}
