//! The ways to run a command: the columns of the tables.

use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::geteuid;

/// What a sandbox shows, so that every target runs the same programs.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone)]
pub enum Target {
    Native,
    /// New namespaces and nothing else: the least that starting any sandbox costs.
    Bwrap,
    /// Only for containers.
    Runc,
    Ravelin {
        name: String,
        program: PathBuf,
        platform: &'static str,
    },
    Runsc(PathBuf),
}

/// Where a sandbox's writes to its current folder go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Writes {
    CopyOnWrite,
    /// To the host.
    Through,
}

impl Target {
    pub fn name(&self) -> &str {
        match self {
            Self::Native => "native",
            Self::Bwrap => "bwrap",
            Self::Runc => "runc",
            Self::Ravelin { name, .. } => name,
            Self::Runsc(_) => "runsc",
        }
    }

    /// Runs `args` in `folder`. `options` are for Ravelin alone.
    pub fn command(&self, folder: &Path, options: &[String], args: &[&str]) -> Command {
        self.command_with(Writes::CopyOnWrite, folder, options, args)
    }

    /// The same, with a choice of `writes` for Ravelin and gVisor.
    pub fn command_with(
        &self,
        writes: Writes,
        folder: &Path,
        options: &[String],
        args: &[&str],
    ) -> Command {
        let mut command;
        match self {
            Self::Native | Self::Runc => command = Command::new("env"),
            Self::Bwrap => {
                command = Command::new("bwrap");
                command.args(["--unshare-all", "--ro-bind", "/", "/"]);
                command.args(["--dev", "/dev", "--proc", "/proc"]);
            }
            Self::Ravelin { program, platform, .. } => {
                command = Command::new(program);
                command.args(["do", "--platform", platform]);
                if writes == Writes::Through {
                    command.arg("--rw").arg(folder);
                }
                command.args(options).arg("--");
            }
            Self::Runsc(path) => {
                command = Command::new(path);
                command.arg("--root").arg(folder.join("runsc-state"));
                command.args((!geteuid().is_root()).then_some("--rootless"));
                command.args(["--network=none", "--ignore-cgroups"]);
                match writes {
                    Writes::CopyOnWrite => command.arg("do"),
                    // Unlike the root, a volume shows the host's edits, as `--rw` does.
                    Writes::Through => command
                        .args(["--overlay2=none", "do", "--force-overlay=false", "--volume"])
                        .arg(folder),
                };
            }
        }
        command.args(args).current_dir(folder).env_clear().env("PATH", PATH);
        command
    }
}
