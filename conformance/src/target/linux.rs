//! Linux itself, in private namespaces where the host's files are read-only.
//!
//! The tool runs itself again to get a process with one thread. That one makes the namespaces and
//! forks their process 1, with whose end the kernel kills all the rest.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, exit};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, fork, getegid, geteuid, setsid};
use rustix::net::{AddressFamily, SocketType, socket};
use rustix::process::{WaitOptions, wait};
use rustix::thread::remove_capability_from_bounding_set;

use super::oci::DOCKER_CAPABILITIES;
use super::{Job, NOBODY, Stage, User, is_root, trace};

pub(super) fn command(job: &Job, user: User, stage: &Stage) -> Result<Command> {
    let shows = [vec![stage.kit()], job.shows.clone()].concat();
    let plan = (Job { shows, input: String::new(), ..job.clone() }, user);
    let mut command = Command::new("/proc/self/exe");
    command.arg("enter").arg(serde_json::to_string(&plan)?);
    Ok(command)
}

/// Carries out what [`command`] has planned, and exits as the job does.
pub fn enter(plan: &str) -> Result<bool> {
    let (job, user): (Job, User) = serde_json::from_str(plan)?;
    let drops_root = is_root() && user == User::Ordinary;
    set_pdeathsig(Signal::SIGKILL)?;
    // SAFETY: nothing here owns a descriptor yet. These are what the tool's caller has leaked.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    make_namespaces(user)
        .context("cannot make namespaces; run as root, or allow user namespaces")?;
    // SAFETY: this process has one thread.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        exit(reap_until(child.as_raw())?);
    }
    set_pdeathsig(Signal::SIGKILL)?;
    setsid()?;
    make_mounts(&job).context("cannot make private mounts")?;
    raise_loopback().context("cannot bring up the loopback")?;
    if !job.is_trusted {
        for capability in DOCKER_CAPABILITIES.complement().iter_names().map(|(_, it)| it) {
            // An older kernel does not know the newest.
            remove_capability_from_bounding_set(capability).or_else(|error| match error {
                rustix::io::Errno::INVAL => Ok(()),
                _ => Err(error),
            })?;
        }
    }
    let args = if job.is_traced { trace::stopped(&job.args) } else { job.args.clone() };
    let mut command = Command::new(&args[0]);
    command.args(&args[1..]).env_clear().envs(job.variables()).current_dir("/tmp");
    if drops_root {
        command.uid(NOBODY).gid(NOBODY);
    }
    let child = command.spawn().with_context(|| format!("cannot run {}", args[0]))?.id() as i32;
    exit(if job.is_traced { trace::follow(child).map(|()| 0)? } else { reap_until(child)? })
}

fn make_namespaces(user: User) -> Result<()> {
    if !is_root() {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        let map = |id| format!("{} {id} 1", if user == User::Root { 0 } else { id });
        unshare(CloneFlags::CLONE_NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", map(uid))?;
        fs::write("/proc/self/gid_map", map(gid))?;
    }
    let names = CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWNET;
    Ok(unshare(names | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID)?)
}

fn make_mounts(job: &Job) -> Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    let (size, flags) = (size_of_val(&attributes), libc::AT_RECURSIVE);
    // SAFETY: the path and the attributes outlive the call, and the size is theirs.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            c"/".as_ptr(),
            flags,
            &attributes,
            size,
        )
    })?;
    // The new mounts may cover what is to be shown.
    let shown = job.shows.iter().map(File::open).collect::<Result<Vec<_>, _>>()?;
    for (path, kind, options) in [
        ("/proc", "proc", ""),
        ("/sys", "sysfs", ""),
        ("/dev/pts", "devpts", "ptmxmode=0666,mode=0620"),
        ("/dev/shm", "tmpfs", ""),
        ("/tmp", "tmpfs", ""),
    ] {
        let flags = if kind == "sysfs" { MsFlags::MS_RDONLY } else { MsFlags::empty() };
        mount(Some(kind), path, Some(kind), flags, Some(options)).context(path)?;
    }
    for (path, folder) in job.shows.iter().zip(shown) {
        let source = format!("/proc/self/fd/{}", folder.as_raw_fd());
        fs::create_dir_all(path)?;
        mount(Some(&*source), path, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    }
    Ok(())
}

fn raise_loopback() -> Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let ifr_name = std::array::from_fn(|at| *b"lo".get(at).unwrap_or(&0) as libc::c_char);
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as i16 };
    let request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: this request only reads an `ifreq`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) })?;
    Ok(())
}

/// Gives the status of `child`, as a shell does.
fn reap_until(child: i32) -> Result<i32> {
    loop {
        if let Some((pid, status)) = wait(WaitOptions::empty())?
            && pid.as_raw_pid() == child
        {
            return Ok(status
                .exit_status()
                .unwrap_or(128 + status.terminating_signal().unwrap_or(0)));
        }
    }
}
