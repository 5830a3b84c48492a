//! Namespaces with nothing in them: no host process, file, network interface or IPC object.
//!
//! The Sentry is the first process of its pid namespace, so the host kills every stub when it ends.

use libc::c_int;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process;

const EMPTY: c_int = libc::CLONE_NEWPID
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS;

/// Flags for `clone`, best first. Root can do without a user namespace where those are turned off.
pub const CHOICES: [c_int; 2] = [libc::CLONE_NEWUSER | EMPTY, EMPTY];

/// Replaces the mounts that a new mount namespace starts with by one empty, read-only folder.
pub fn leave_host_files() -> rustix::io::Result<()> {
    mount::mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    // Any folder would do as the mount point, and the gofer needs this one to exist anyway.
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount::mount(c"none", c"/proc", c"tmpfs", flags, None)?;
    process::chdir(c"/proc")?;
    // This stacks the old root on the new one, from where it can be detached: pivot_root(2).
    process::pivot_root(c".", c".")?;
    mount::unmount(c".", UnmountFlags::DETACH)
}
