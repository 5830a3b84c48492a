//! The supervisor's host namespaces.
//!
//! The guest is in none of them: it has the Sentry's. But the gofers are, so the network and the user
//! namespace decide what it reaches and who owns its files, and engines share all of them between
//! the containers of a pod by way of this process.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{self, Gid, Uid};
use oci_spec::runtime::{LinuxIdMapping, LinuxNamespaceType as Kind};
use rustix::net::{AddressFamily, SocketType};

use super::bundle::Config;
use super::supervisor::{Creator, Step, step};
use crate::failure::{Attempt, Result};
use crate::spec::SandboxSpec;

const JOINABLE: [Kind; 4] = [Kind::Network, Kind::Uts, Kind::Ipc, Kind::Cgroup];

fn flag(kind: Kind) -> CloneFlags {
    CloneFlags::from_bits_retain(kind as i32)
}

/// Whether `path` stands for a namespace of this kind.
pub fn is_namespace(path: &Path, kind: Kind) -> bool {
    const NS_GET_NSTYPE: libc::Ioctl = 0xb703;
    // SAFETY: the request takes no argument.
    let kind_of = |file: File| unsafe { libc::ioctl(file.as_raw_fd(), NS_GET_NSTYPE) };
    path.is_file() && File::open(path).is_ok_and(|file| kind_of(file) == kind as i32)
}

/// What is joined comes before the user namespace, and what is made after it, so that it owns those.
pub fn enter(config: &Config, creator: &Creator) -> Result<()> {
    let settings = config.settings()?;
    if let Some(adjustment) = config.process()?.oom_score_adj() {
        let written = fs::write("/proc/self/oom_score_adj", adjustment.to_string());
        let _ = written
            .to("apply process.oomScoreAdj on the host")
            .inspect_err(|it| crate::warn(&it.message));
    }
    for kind in JOINABLE.into_iter().chain([Kind::User]) {
        if let Some(Some(path)) = config.namespace(kind) {
            let joined = File::open(path).and_then(|file| Ok(setns(file, flag(kind))?));
            joined.to(format_args!(
                "join the {kind} namespace at {} (linux.namespaces)",
                path.display()
            ))?;
        }
    }
    if config.namespace(Kind::User) == Some(None) {
        unshare(CloneFlags::CLONE_NEWUSER).to("make a user namespace (linux.namespaces)")?;
        step(creator, &Step::HasUserNamespace)?;
    }
    if config.namespace(Kind::User).is_some() {
        become_root().to("become root of the user namespace")?;
    }
    let new = JOINABLE.into_iter().filter(|&kind| config.namespace(kind) == Some(None));
    unshare(new.map(flag).collect()).to("make the namespaces in linux.namespaces")?;
    if config.namespace(Kind::Network) == Some(None) {
        raise_loopback().to("bring up the loopback interface")?;
    }
    if let Some(name) = config
        .spec
        .hostname()
        .as_ref()
        .filter(|it| !it.is_empty() && config.namespace(Kind::Uts).is_some())
    {
        unistd::sethostname(name).to("set hostname")?;
    }
    for (path, value) in settings.iter().filter(|(path, _)| path.starts_with("net/")) {
        fs::write(format!("/proc/sys/{path}"), value)
            .to(format_args!("set {} (linux.sysctl)", path.replace('/', ".")))?;
    }
    Ok(())
}

/// A container with no name of its own goes by that of the namespace that it is in.
pub fn adopt_names(spec: &mut SandboxSpec) {
    if spec.hostname.is_empty() {
        spec.hostname = rustix::system::uname().nodename().to_string_lossy().into();
    }
}

/// The Sentry starts from the settings of the network namespace, which in a pod another container has
/// made.
pub fn adopt_settings(spec: &mut SandboxSpec) {
    let found = ["net/core/somaxconn", "net/ipv4/ip_unprivileged_port_start"]
        .map(|path| Some((path.into(), fs::read_to_string(format!("/proc/sys/{path}")).ok()?)));
    spec.settings.splice(..0, found.into_iter().flatten());
}

fn become_root() -> nix::Result<()> {
    let (user, group) = (Uid::from_raw(0), Gid::from_raw(0));
    // An ordinary user's namespace forbids this, and may have no root.
    let _ = unistd::setgroups(&[]);
    match unistd::setresgid(group, group, group).and_then(|()| unistd::setresuid(user, user, user))
    {
        Ok(()) | Err(nix::Error::EINVAL) => nix::sys::prctl::set_dumpable(true),
        failed => failed,
    }
}

fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
    let request = libc::ifreq {
        ifr_name,
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as i16 },
    };
    // SAFETY: the request is of the type that this ioctl reads.
    nix::Error::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) })?;
    Ok(())
}

/// Fills in the user namespace that `pid` has just made.
pub fn map_ids(config: &Config, pid: i32) -> Result<()> {
    let linux = config.linux();
    write_map(pid, "uid", linux.uid_mappings().as_deref().unwrap_or_default())
        .to("apply linux.uidMappings")?;
    write_map(pid, "gid", linux.gid_mappings().as_deref().unwrap_or_default())
        .to("apply linux.gidMappings")
}

/// An ordinary user can map its own id, and for more needs the set-uid tools.
fn write_map(pid: i32, kind: &str, map: &[LinuxIdMapping]) -> io::Result<()> {
    let text: String = map
        .iter()
        .map(|it| format!("{} {} {}\n", it.container_id(), it.host_id(), it.size()))
        .collect();
    let write = |name: &str, text: &str| fs::write(format!("/proc/{pid}/{name}"), text);
    let name = format!("{kind}_map");
    match write(&name, &text) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
        written => return written,
    }
    if matches!(map, [only] if only.size() == 1) {
        return write("setgroups", "deny").and_then(|()| write(&name, &text));
    }
    let output = Command::new(format!("new{kind}map"))
        .arg(pid.to_string())
        .args(text.split_whitespace())
        .output()?;
    let complaint = String::from_utf8_lossy(&output.stderr).trim().to_string();
    output.status.success().then_some(()).ok_or(io::Error::other(complaint))
}
