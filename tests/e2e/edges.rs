//! A guest that works at the edge of a mount, or of its terminal. `tests/fences` shows that each of
//! these fails without its fence. None depends on the platform.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use crate::harness::{Platform, Run, Site, User};
use crate::host::Process;
use crate::window::Window;

/// Runs each line of its first argument, and prints the error that it ends in.
const ATTEMPT: &str = "import ctypes, errno, mmap, os, sys
libc = ctypes.CDLL(None, use_errno=True)
def c(result):
    if result == -1: raise OSError(ctypes.get_errno(), '')
for line in sys.argv[1].splitlines():
    try: exec(line.strip()); print('done')
    except OSError as error: print(errno.errorcode[error.errno])";

/// Root's gofer has the most rights.
fn site() -> Option<Site> {
    let site = Site::new(Platform::Seccomp, User::Root)?;
    for name in ["rw/file", "ro/file", "../outside/file"] {
        site.write(name, "original");
    }
    Some(site)
}

/// Each attempt comes with how it must end.
#[track_caller]
fn attempt(site: &Site, attempts: &[(&str, &str)]) {
    let state = || {
        let paths = ["ro", "ro/file", "../outside", "../outside/file"];
        let about = paths.map(|path| fs::metadata(site.work.join(path)).unwrap());
        about.map(|it| (it.ino(), it.nlink(), it.len(), it.ctime(), it.ctime_nsec()))
    };
    let (before, (lines, ends)): (_, (Vec<_>, Vec<_>)) =
        (state(), attempts.iter().copied().unzip());
    let command = ["python3", "-Sc", ATTEMPT, &lines.join("\n")];
    let found = site.sandbox(&["--rw", "rw", "--ro", "ro"], &command).succeeds();
    assert_eq!(found.lines().collect::<Vec<_>>(), ends);
    assert_eq!(state(), before, "the host has changed");
}

#[test]
fn no_symlink_leads_out_of_a_writable_mount() {
    let Some(site) = site() else { return };
    symlink("../../outside", site.work.join("rw/relative")).unwrap();
    symlink(site.work.join("../outside/file"), site.work.join("rw/absolute")).unwrap();
    let attempts = [
        ("os.stat('rw/relative/file')", "ENOENT"),
        ("open('rw/relative/new', 'w')", "ENOENT"),
        ("open('rw/absolute', 'r+')", "ENOENT"),
        ("os.chmod('rw/absolute', 0)", "ENOENT"),
        ("os.symlink('../../outside/file', 'rw/own'); os.truncate('rw/own', 0)", "ENOENT"),
        ("os.stat('../../outside', dir_fd=os.open('rw', os.O_PATH))", "ENOENT"),
        ("os.symlink('../ro/file', 'rw/across'); open('rw/across', 'w')", "EROFS"),
    ];
    attempt(&site, &attempts);
}

#[test]
fn no_file_is_linked_or_moved_into_a_writable_mount() {
    let Some(site) = site() else { return };
    let attempts = [
        ("os.link('ro/file', 'rw/link')", "EXDEV"),
        ("c(libc.linkat(os.open('ro/file', os.O_RDONLY), b'', -100, b'rw/link', 0x1000))", "EXDEV"),
        ("os.rename('ro/file', 'rw/moved')", "EXDEV"),
    ];
    attempt(&site, &attempts);
}

#[test]
fn root_cannot_make_a_read_only_mount_writable() {
    let Some(site) = site() else { return };
    let attempts = [
        ("c(libc.mount(None, b'ro', None, ctypes.c_long(32 | 4096), None))", "EPERM"),
        ("c(libc.mount(b'ro', b'/tmp', None, ctypes.c_long(4096), None))", "done"),
        ("c(libc.mount(None, b'/tmp', None, ctypes.c_long(32 | 4096), None))", "EPERM"),
        ("open('/tmp/file', 'w')", "EROFS"),
    ];
    attempt(&site, &attempts);
}

#[test]
fn a_file_that_is_open_for_reading_gives_no_way_to_write() {
    let Some(site) = site() else { return };
    let attempts = [
        ("fd = os.open('ro/file', os.O_RDONLY)", "done"),
        ("open(f'/proc/self/fd/{fd}', 'w')", "EROFS"),
        ("mmap.mmap(fd, 1)", "EACCES"),
        ("os.fchmod(fd, 0)", "EROFS"),
        ("os.utime(fd)", "EROFS"),
        ("os.setxattr(fd, 'user.note', b'')", "EROFS"),
        ("os.open('ro/file', os.O_RDONLY | os.O_TRUNC)", "EROFS"),
    ];
    attempt(&site, &attempts);
}

#[test]
fn a_set_uid_file_that_is_written_through_a_mapping_loses_the_bit() {
    let Some(site) = site() else { return };
    let file = site.work.join("rw/file");
    fs::set_permissions(&file, Permissions::from_mode(0o6755)).unwrap();
    attempt(&site, &[("mmap.mmap(os.open('rw/file', os.O_RDWR), 1)[0] = ord('O')", "done")]);
    assert_eq!(fs::read(&file).unwrap(), b"Original");
    assert_eq!(fs::metadata(&file).unwrap().mode() & 0o7777, 0o755);
}

#[test]
fn no_device_is_made_on_the_host_or_given_another_name_or_mode() {
    let Some(site) = site() else { return };
    site.native(&["mknod", "-m", "600", "rw/null", "c", "1", "3"]).succeeds();
    let attempts = [
        ("os.mknod('rw/new', 0o20666, os.makedev(1, 3))", "EPERM"),
        ("os.chmod('rw/null', 0o666)", "EPERM"),
        ("os.link('rw/null', 'rw/twin')", "EPERM"),
    ];
    attempt(&site, &attempts);
}

#[test]
fn input_that_the_guest_pushes_does_not_reach_the_callers_shell() {
    let Some(site) = site() else { return };
    // The guest's terminal reads the caller's while the sandbox runs, unless that is not its input.
    let push = "import fcntl, termios
for byte in b'pushed ': fcntl.ioctl(2, termios.TIOCSTI, bytes([byte]))";
    let shell =
        r#""$0" do python3 -Sc "$1" </dev/null; echo "status $?"; read line; echo "[$line]""#;
    let binary = site.binary.to_str().unwrap();
    let mut window =
        Window::new(site.native(&["setsid", "--wait", "--ctty", "sh", "-c", shell, binary, push]));
    window.expect("status 0");
    window.press("typed\n").expect("[");
    assert_eq!(window.expect("]"), "typed");
    window.close();
}

#[test]
fn only_the_launcher_has_the_callers_terminal_to_control_it() {
    let Some(site) = site() else { return };
    let (binary, script) = (site.binary.to_str().unwrap(), "echo ready; read _");
    let mut window =
        Window::new(site.native(&["setsid", "--wait", "--ctty", binary, "do", "sh", "-c", script]));
    window.expect("ready");
    let tree = Process::tree(window.pid());
    let controlled = tree.iter().filter(|it| it.name.starts_with("ravelin") && it.has_terminal());
    assert_eq!(controlled.map(|it| &it.name).collect::<Vec<_>>(), ["ravelin"]);
    window.press("\r");
    window.close();
}
