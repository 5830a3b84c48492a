//! Tries a platform by running this very program in a sandbox on it.

use std::env;
use std::process::{Command, Stdio};

use ravelin_kvm::Flavour;
use ravelin_platform::Kind;

use super::Finding;
use crate::failure::{Attempt, Failure, Result};

pub fn all() -> Vec<Finding> {
    let examine = |kind: Kind| {
        let (gives, advice) = about(kind);
        let log = try_out(&kind.to_string());
        let flavour = log.as_deref().ok().and_then(|log| logged(log, "found KVM", "flavour="));
        match flavour {
            Some(flavour) if flavour == Flavour::Pvm.to_string() => Finding {
                advice: Some("For isolation by hardware, use a host that has VT-x or AMD-V."),
                ..Finding::new(kind, Ok(format!("{gives}, which PVM runs in software")), advice)
            },
            Some(_) => Finding::new(kind, Ok(format!("{gives}, on VT-x or AMD-V")), advice),
            None => Finding::new(kind, log.map(|_| gives.into()), advice),
        }
    };
    Kind::ALL.map(examine).into()
}

pub fn auto() -> Option<String> {
    logged(&try_out("auto").ok()?, "started the platform", "platform=")
}

/// A field of the line that has `message`.
fn logged(log: &str, message: &str, field: &str) -> Option<String> {
    let line = log.lines().find(|line| line.contains(message))?;
    line.split(' ').find_map(|word| word.strip_prefix(field)).map(String::from)
}

/// What a platform gives, and how to get it.
fn about(kind: Kind) -> (&'static str, &'static str) {
    match kind {
        Kind::Kvm => (
            "guest code runs in virtual machines",
            "It needs Linux 5.16, and a /dev/kvm that this user may read and write.",
        ),
        Kind::Seccomp => (
            "guest code runs in host processes, and a filter catches its syscalls",
            "It needs Linux 5.9, a processor with FSGSBASE, and no outer seccomp listener.",
        ),
        Kind::Ptrace => (
            "guest code runs in traced host processes, which is slower",
            "It needs Linux 5.9, kernel.yama.ptrace_scope below 2, and no outer tracer.",
        ),
    }
}

/// Gives the sandbox's log. Fences are another matter, so their lack is no failure here.
fn try_out(platform: &str) -> Result<String> {
    let program = env::current_exe().to("find this program")?;
    let mut mount = program.clone().into_os_string();
    mount.push(":/ravelin");
    let mut command = Command::new(program);
    command.args(["do", "--platform", platform, "--allow-weak-confinement", "--log=/dev/stdout"]);
    command.args(["--timeout=60s", "--cwd=/", "--ro"]).arg(mount).args(["/ravelin", "--version"]);
    let output = command.current_dir("/").stdin(Stdio::null()).output().to("start a sandbox")?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(Failure::new(match complaint.lines().last() {
        Some(line) => {
            let line = line.trim_start_matches("ravelin: ");
            line.trim_start_matches(&format!("cannot use --platform {platform}: ")).into()
        }
        None => format!("a trial ended with {}", output.status),
    }))
}
