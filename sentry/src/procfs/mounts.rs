//! The lists of mounts and of file systems.

use ravelin_abi::fs::MountFlags;
use ravelin_abi::{Errno, Result};

use super::entry::Subject;
use super::text::Text;
use crate::vfs::{self, MountInfo};

pub const FILE_SYSTEMS: &str =
    "nodev\tsysfs\nnodev\ttmpfs\nnodev\tproc\nnodev\tdevpts\nnodev\toverlay\n";

/// What would split a path into two fields or lines.
const SPECIAL: &[u8] = b" \t\n\\";

pub fn mounts(it: &Subject, out: &mut Text) -> Result<()> {
    for MountInfo { path, flags, fs, .. } in visible(it)? {
        write!(out, "{} ", fs.name);
        out.push_escaped(&path, SPECIAL);
        writeln!(out, " {} {} 0 0", fs.name, options(flags));
    }
    Ok(())
}

pub fn mountinfo(it: &Subject, out: &mut Text) -> Result<()> {
    for MountInfo { id, parent_id, device, path, flags, fs } in visible(it)? {
        write!(out, "{id} {parent_id} {}:{} / ", device.major, device.minor);
        out.push_escaped(&path, SPECIAL);
        let access = options(flags & MountFlags::RDONLY);
        writeln!(out, " {} - {} {} {access}", options(flags), fs.name, fs.name);
    }
    Ok(())
}

fn visible(it: &Subject) -> Result<Vec<MountInfo>> {
    Ok(vfs::mounts(it.reader, &it.task.fs().ok_or(Errno::EINVAL)?.root()?))
}

fn options(flags: MountFlags) -> String {
    let access = if flags.contains(MountFlags::RDONLY) { "ro" } else { "rw" };
    let others = [
        (MountFlags::NOSUID, ",nosuid"),
        (MountFlags::NODEV, ",nodev"),
        (MountFlags::NOEXEC, ",noexec"),
    ];
    let others = others.into_iter().filter(|(flag, _)| flags.contains(*flag));
    [access].into_iter().chain(others.map(|(_, name)| name)).collect()
}
