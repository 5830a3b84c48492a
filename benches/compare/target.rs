//! The ways to run a command.

use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, geteuid};

/// A run that takes this long has hung.
const PATIENCE: Duration = Duration::from_secs(30);

pub enum Target {
    Native,
    /// New namespaces and nothing else: the least that starting any sandbox costs.
    Bwrap,
    /// Only for containers.
    Runc,
    /// On the platform of this name.
    Ravelin(&'static str),
    Runsc(PathBuf),
}

pub struct Run {
    pub elapsed: Duration,
    pub output: String,
}

impl Target {
    pub fn name(&self) -> &str {
        match self {
            Self::Native => "native",
            Self::Bwrap => "bwrap",
            Self::Runc => "runc",
            Self::Ravelin(platform) => platform,
            Self::Runsc(_) => "runsc",
        }
    }

    /// Runs `args` in `folder`. Anything but a clean exit is an error.
    pub fn run(&self, folder: &Path, args: &[&str]) -> io::Result<Run> {
        time(self.command(folder, &[], args), folder)
    }

    /// `options` are for Ravelin alone.
    pub fn command(&self, folder: &Path, options: &[&str], args: &[&str]) -> Command {
        let mut command;
        match self {
            Self::Native | Self::Runc => command = Command::new("env"),
            Self::Bwrap => {
                command = Command::new("bwrap");
                command.args(["--unshare-all", "--ro-bind", "/", "/"]);
                command.args(["--dev", "/dev", "--proc", "/proc"]);
            }
            Self::Ravelin(platform) => {
                command = Command::new(env!("CARGO_BIN_EXE_ravelin"));
                command.args(["do", "--platform", platform]).args(options).arg("--");
            }
            Self::Runsc(path) => {
                command = Command::new(path);
                command.arg("--root").arg(folder.join("runsc-state"));
                command.args((!geteuid().is_root()).then_some("--rootless"));
                command.args(["--network=none", "--ignore-cgroups", "do"]);
            }
        }
        command.args(args);
        command
    }
}

pub fn time(mut command: Command, folder: &Path) -> io::Result<Run> {
    // Files rather than pipes, which the remains of a crashed sandbox could hold open.
    let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.current_dir(folder).process_group(0);
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(errors.try_clone()?);
    let start = Instant::now();
    let child = command.spawn().map_err(crate::about(command.get_program().display()))?;
    let (status, end) = wait(child)?;
    if !status.success() {
        let errors = contents(errors)?;
        let cause = errors.lines().next().unwrap_or("no message");
        return Err(io::Error::other(format!("{status}: {cause}")));
    }
    Ok(Run { elapsed: end - start, output: contents(output)? })
}

/// Waits for `child`, killing its process group if it hangs. Returns how and when it ended.
fn wait(mut child: Child) -> io::Result<(ExitStatus, Instant)> {
    let group = Pid::from_raw(child.id() as i32);
    let (ended, end) = mpsc::channel::<()>();
    let watchdog = thread::spawn(move || {
        end.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout)
            && killpg(group, Signal::SIGKILL).is_ok()
    });
    let result = (child.wait()?, Instant::now());
    drop(ended);
    match watchdog.join() {
        Ok(false) => Ok(result),
        _ => Err(io::ErrorKind::TimedOut.into()),
    }
}

fn contents(mut file: fs::File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}
