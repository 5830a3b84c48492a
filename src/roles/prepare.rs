//! What a sandbox's first task does before it runs the command: mounts, folder and streams.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ravelin_abi::fs::{AtFlags, FdFlags, Mode, MountFlags, OpenFlags, TransferFlags};
use ravelin_abi::{Errno, Fd, Gid, Result, Uid};
use ravelin_gofer::Rights;
use ravelin_sentry::dev::{self, HostStream};
use ravelin_sentry::tty::Console;
use ravelin_sentry::vfs::{self, Change, Location};
use ravelin_sentry::{CurrentTask, fs, procfs};

use crate::launch::Streams;
use crate::spec::{Mount, Source};

/// The guest's user, who owns the caller's files.
pub type Owner = (Uid, Gid);

const ROOT: Owner = (Uid::ROOT, Gid::ROOT);

pub fn mount_all(task: &CurrentTask, mounts: &[Mount], owner: Owner) -> Result<(), String> {
    let mut grant = 0;
    for it in mounts {
        mount(task, it, grant, owner).map_err(|errno| match it.grant() {
            Some(host) => {
                format!("cannot show {} at {}: {errno}", host.path.display(), it.path.display())
            }
            None => format!("cannot make {} in the sandbox: {errno}", it.path.display()),
        })?;
        grant += u32::from(it.grant().is_some());
    }
    Ok(())
}

pub fn enter(task: &CurrentTask, cwd: &Path, owner: Owner) -> Result<(), String> {
    make_folder(task, cwd, Mode::new(0o755), owner)
        .and_then(|folder| task.fs().change_directory(task, folder))
        .map_err(|errno| format!("cannot start in {}: {errno}", cwd.display()))
}

pub fn open_streams(task: &CurrentTask, streams: Streams, console: &Console) -> Result<()> {
    let terminal = streams.console.map(|(config, _)| console.open(task, config)).transpose()?;
    for (fd, stream) in (0..).map(Fd).zip(streams.plain) {
        let file = match stream {
            Some(stream) => HostStream::open(task, stream)?,
            None => terminal.clone().ok_or(Errno::ENXIO)?,
        };
        task.files().install_at(task, fd, file, FdFlags::empty())?;
    }
    Ok(())
}

fn mount(task: &CurrentTask, mount: &Mount, grant: u32, owner: Owner) -> Result<()> {
    let (path, plain) = (&mount.path, MountFlags::NOSUID | MountFlags::NODEV);
    let (root, flags) = match &mount.source {
        Source::Host(host) if host.rights == Rights::Write => {
            (fs::host(task, grant, owner)?, plain)
        }
        Source::Host(_) => (fs::host(task, grant, owner)?, plain | MountFlags::RDONLY),
        Source::CopyOnWrite(host) => {
            // When root is the caller, the system's files are not to become the guest user's.
            let is_system = host.rights == Rights::Public || *path == *"/";
            let lower = fs::host(task, grant, if is_system { ROOT } else { owner })?;
            (fs::overlay(task, lower)?, MountFlags::empty())
        }
        Source::Memory { mode } => (fs::tmpfs(task, Mode::new(*mode)), MountFlags::empty()),
        Source::Home => {
            let root = fs::tmpfs(task, Mode::new(0o755));
            root.ops().change(task, &root, &handing_to(owner))?;
            (root, plain)
        }
        Source::Proc => (procfs::proc(task), plain | MountFlags::NOEXEC),
        Source::Sys => (procfs::sys(task), plain | MountFlags::NOEXEC | MountFlags::RDONLY),
        Source::Dev => return dev::populate(task),
        Source::Folder { mode } => {
            return make_folder(task, path, Mode::new(*mode), ROOT).map(drop);
        }
        Source::Text(contents) => return replace_file(task, path, contents),
        Source::Replacement(contents) => {
            let flags = OpenFlags::CREAT | OpenFlags::EXCL;
            let _ =
                vfs::unlink(task, guest(path)).and_then(|()| write(task, path, flags, contents));
            return Ok(());
        }
        Source::Addition(text) => {
            let _ = write(
                task,
                path,
                OpenFlags::APPEND | OpenFlags::NOFOLLOW | OpenFlags::NONBLOCK,
                text,
            );
            return Ok(());
        }
        Source::Symlink(target) => {
            return match vfs::make_symlink(task, guest(path), bytes(target)) {
                Err(Errno::EEXIST) => Ok(()),
                made => made.map(drop),
            };
        }
    };
    vfs::mount_at_boot(task, bytes(path), root, flags)
}

fn replace_file(task: &CurrentTask, path: &Path, contents: &str) -> Result<()> {
    make_folder(task, path.parent().unwrap_or(path), Mode::new(0o755), ROOT)?;
    // If this matters, making the file says why.
    let _ = vfs::unlink(task, guest(path));
    write(task, path, OpenFlags::CREAT | OpenFlags::EXCL, contents)
}

fn write(task: &CurrentTask, path: &Path, flags: OpenFlags, contents: &str) -> Result<()> {
    let file = vfs::open(task, guest(path), flags | OpenFlags::WRONLY, Mode::new(0o644))?;
    file.write_chunk(task, None, contents.as_bytes(), TransferFlags::empty()).map(drop)
}

/// Finds a folder, or makes it with those that lead to it.
fn make_folder(task: &CurrentTask, path: &Path, mode: Mode, owner: Owner) -> Result<Location> {
    let find = || vfs::resolve(task, guest(path), AtFlags::empty());
    match (find(), path.parent()) {
        (Err(Errno::ENOENT), Some(parent)) => make_folder(task, parent, Mode::new(0o755), owner)?,
        (found, _) => return found,
    };
    vfs::make_directory(task, guest(path), mode)?;
    let folder = find()?;
    let change = Change { mode: Some(mode), ..handing_to(owner) };
    folder.inode().ops().change(task, folder.inode(), &change)?;
    Ok(folder)
}

fn handing_to((uid, gid): Owner) -> Change {
    Change { uid: Some(uid), gid: Some(gid), ..Change::default() }
}

fn guest(path: &Path) -> vfs::Path<'_> {
    vfs::Path::new(bytes(path))
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}
