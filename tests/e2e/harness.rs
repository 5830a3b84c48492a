//! Runs commands on Linux and in sandboxes, as root and as an ordinary user.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rustix::event::{self, PollFd, PollFlags};
use rustix::process::{Pid, Signal};

/// Far longer than anything takes. It turns a hang into a failure.
pub const TIMEOUT: Duration = Duration::from_secs(180);
/// The same inside and outside, so that both find the same programs.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const NOBODY: u32 = 65534;

/// Makes four tests of each function: on each platform, and on `seccomp` as both kinds of user.
///
/// ```ignore
/// sandbox_tests! {
///     fn echo_prints_its_argument(site: &Site) {
///         assert_eq!(site.sandbox(&[], &["echo", "hi"]).succeeds(), "hi\n");
///     }
/// }
/// ```
///
/// To keep CI short, a function may have `is slow` before its body, and then runs only as an
/// ordinary user; `is slowest`, and then runs on `seccomp` alone; or `is long`, and then does not run.
/// `scripts/test --all` runs the rest.
macro_rules! sandbox_tests {
    ($($(#[$meta:meta])* fn $name:ident($site:ident: &Site) $(is $pace:ident)? $body:block)*) => {$(
        $(#[$meta])*
        fn $name($site: &$crate::harness::Site) $body

        mod $name {
            sandbox_tests! { @sites $name $($pace)? }
        }
    )*};
    (@sites $name:ident) => { sandbox_tests! { @sites $name [] [] [] } };
    (@sites $name:ident slow) => { sandbox_tests! { @sites $name [] [ignore] [] } };
    (@sites $name:ident slowest) => { sandbox_tests! { @sites $name [] [ignore] [ignore] } };
    (@sites $name:ident long) => { sandbox_tests! { @sites $name [ignore] [ignore] [ignore] } };
    (@sites $name:ident [$($first:meta)?] [$($as_root:meta)?] [$($elsewhere:meta)?]) => {
        site_tests! { super::$name;
            $(#[$first])? seccomp_user: Seccomp Ordinary,
            $(#[$as_root])? seccomp_root: Seccomp Root,
            $(#[$elsewhere])? ptrace_user: Ptrace Ordinary,
            $(#[$as_root])? kvm_root: Kvm Root
        }
    };
}

macro_rules! site_tests {
    ($run:expr; $($(#[$meta:meta])* $test:ident: $platform:ident $user:ident),*) => {$(
        $(#[$meta])*
        #[test]
        fn $test() {
            use $crate::harness::{Platform, Site, User};
            if let Some(site) = Site::new(Platform::$platform, User::$user) {
                $run(&site);
            }
        }
    )*};
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    Kvm,
    Seccomp,
    Ptrace,
}

/// Who runs a command on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    Root,
    Ordinary,
}

/// Where one test runs: a platform, a user, and a scratch folder that the user owns.
#[derive(Clone)]
pub struct Site {
    pub platform: Platform,
    pub user: User,
    /// The current folder of every command. Its parent is the test's too, and is not shown.
    pub work: PathBuf,
    /// The binary, where the user can run it.
    pub binary: PathBuf,
    _scratch: Arc<tempfile::TempDir>,
}

impl Site {
    /// Gives nothing, and says so, if the tests cannot act as this user, or the host has no KVM.
    pub fn new(platform: Platform, user: User) -> Option<Self> {
        if user == User::Root && !is_root() {
            cannot_run("it needs root");
            return None;
        }
        if platform == Platform::Kvm && !Path::new("/dev/kvm").exists() {
            cannot_run("it needs /dev/kvm");
            return None;
        }
        reset_signals();
        let scratch = tempfile::Builder::new().prefix("ravelin-e2e.").tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        let (work, binary) = (root.join("work"), root.join("ravelin"));
        let site = Self { platform, user, work, binary, _scratch: Arc::new(scratch) };
        site.make_folder(&site.work);
        // The checkout may lie in a home folder that other users cannot enter.
        share(Path::new(env!("CARGO_BIN_EXE_ravelin")), &site.binary);
        Some(site)
    }

    /// Makes a folder that the user owns. A relative path starts at `work`.
    pub fn make_folder(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self.work.join(path);
        if !path.exists() {
            self.make_folder(path.parent().unwrap());
            fs::create_dir(&path).unwrap();
            self.give(&path, 0o755);
        }
        path.canonicalize().unwrap()
    }

    /// Makes a file that the user owns and may run. A relative path starts at `work`.
    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.work.join(path);
        self.make_folder(path.parent().unwrap());
        fs::write(&path, contents).unwrap();
        self.give(&path, 0o755);
        path.canonicalize().unwrap()
    }

    /// A command on Linux itself, as the user, in `work`, with a clean environment that
    /// chooses the platform.
    pub fn native(&self, args: &[impl AsRef<OsStr>]) -> Command {
        let mut command = Command::new(&args[0]);
        command.args(&args[1..]).current_dir(&self.work).process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.env_clear().env("PATH", PATH).env("LANG", "C.UTF-8");
        command.env("HOME", self.make_folder("../home"));
        command.env("RAVELIN_PLATFORM", format!("{:?}", self.platform).to_lowercase());
        if self.drops_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// `ravelin ARGS`.
    pub fn ravelin(&self, args: &[&str]) -> Command {
        self.native(&[&[self.binary.to_str().unwrap()], args].concat())
    }

    /// `ravelin do OPTIONS -- ARGS`.
    pub fn sandbox(&self, options: &[&str], args: &[&str]) -> Command {
        self.ravelin(&[&["do"], options, &["--"], args].concat())
    }

    fn drops_root(&self) -> bool {
        self.user == User::Ordinary && is_root()
    }

    /// Makes the user its owner.
    pub fn give(&self, path: &Path, mode: u32) {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        if self.drops_root() {
            lchown(path, Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }
}

/// What a command did.
#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The exit code, or minus the signal that killed it.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

pub trait Run {
    /// Runs to the end, which includes the end of its output. Fails the test if that never comes.
    fn outcome(&mut self) -> Outcome;

    /// The standard output of a command that must exit with 0.
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let Outcome { status, stdout, stderr } = self.outcome();
        assert_eq!(status, 0, "\n--- stdout\n{stdout}--- stderr\n{stderr}");
        stdout
    }
}

impl Run for Command {
    #[track_caller]
    fn outcome(&mut self) -> Outcome {
        self.spawn().unwrap_or_else(|error| panic!("cannot run {self:?}: {error}")).outcome()
    }
}

impl Run for Child {
    #[track_caller]
    fn outcome(&mut self) -> Outcome {
        let (finished, watchdog) = mpsc::channel::<()>();
        let (group, stderr) = (Pid::from_child(self), self.stderr.take());
        drop(self.stdin.take());
        let stderr = thread::spawn(move || text(stderr));
        let watchdog = thread::spawn(move || {
            let hung = watchdog.recv_timeout(TIMEOUT).is_err();
            hung && rustix::process::kill_process_group(group, Signal::KILL).is_ok()
        });
        let (stdout, stderr) = (text(self.stdout.take()), stderr.join().unwrap());
        let status = self.wait().unwrap();
        let _ = finished.send(());
        assert!(!watchdog.join().unwrap(), "hung\n--- stdout\n{stdout}--- stderr\n{stderr}");
        let status = status.code().or(status.signal().map(|signal| -signal)).unwrap();
        Outcome { status, stdout, stderr }
    }
}

pub trait Start {
    /// Starts with a pipe for input, and returns once the command has printed `line`.
    fn start_until(&mut self, line: &str) -> Child;
}

impl Start for Command {
    #[track_caller]
    fn start_until(&mut self, line: &str) -> Child {
        let mut child = self.stdin(Stdio::piped()).spawn().unwrap();
        let (mut seen, wanted) = (Vec::new(), format!("{line}\n"));
        while !seen.ends_with(wanted.as_bytes()) {
            let (stdout, mut byte) = (child.stdout.as_mut().unwrap(), [0]);
            let mut ready = [PollFd::new(stdout, PollFlags::IN)];
            let hung = event::poll(&mut ready, Some(&TIMEOUT.try_into().unwrap())) == Ok(0);
            if hung || stdout.read(&mut byte).unwrap() == 0 {
                child.kill().unwrap();
                panic!("no {line:?} after {:?}: {:?}", text(Some(&seen[..])), child.outcome());
            }
            seen.extend(byte);
        }
        child
    }
}

/// Reports a test that cannot run here. Under CI, that is a failure.
pub fn cannot_run(reason: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{test} cannot run: {reason}");
    // Unlike `eprintln!`, this gets past the test runner's capture.
    let _ = writeln!(io::stderr(), "SKIPPED {test}: {reason}");
}

/// Makes a file or a folder appear at a second path, by hard links if possible.
pub fn share(from: &Path, to: &Path) {
    // A copy made by this process would be open for writing in children that other tests fork
    // meanwhile, and could not be run.
    let copy = |flags| Command::new("cp").args([flags, "-T"]).args([from, to]).output().unwrap();
    assert!(copy("-al").status.success() || copy("-a").status.success(), "cannot copy {from:?}");
}

/// Commands would inherit what the tests' caller ignores or blocks. `nohup` ignores one signal, and a
/// shell ignores two for its background jobs.
fn reset_signals() {
    // Rust ignores that one for itself, and restores it for commands.
    for signal in (1..=libc::SIGRTMAX()).filter(|&signal| signal != libc::SIGPIPE) {
        // SAFETY: zeroes are a valid `sigaction`, and the default action runs none of our code.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            if action.sa_sigaction == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_DFL);
            }
        }
    }
    nix::sys::signal::SigSet::empty().thread_set_mask().unwrap();
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn text(stream: Option<impl Read>) -> String {
    let mut bytes = Vec::new();
    if let Some(mut stream) = stream {
        stream.read_to_end(&mut bytes).unwrap();
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
