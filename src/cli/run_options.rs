//! The options of `ravelin do`, and the sandbox that they describe.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use clap::{Args, ValueHint};
use ravelin_abi::{Gid, Uid};
use ravelin_gofer::net::RESOLVER_IP;
use ravelin_sentry::GroupLimits;

use super::layout::{Caller, Layout, MountOptions};
use super::limits::{LimitOptions, show_cgroup};
use super::network::NetworkOptions;
use super::{IsolationOptions, user};
use crate::failure::{Attempt, Failure, Result};
use crate::launch::ignored_signals;
use crate::spec::{Limits, Manner, Network, Process, SandboxSpec, Source, spill_folder};

const HOSTNAME: &str = "ravelin";
const STANDARD_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Args)]
pub struct DoOptions {
    #[command(flatten)]
    mounts: MountOptions,

    /// Start in DIR, which is made if it is missing [default: the current folder]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    cwd: Option<PathBuf>,

    /// Set a variable, or pass it on from the host
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,

    /// Run as this user inside, by number or by name [default: root]
    #[arg(long, value_name = "UID[:GID]")]
    user: Option<String>,

    /// Print decoded syscalls on standard error
    #[arg(long)]
    strace: bool,

    /// At the end, print each syscall's count and time on standard error
    #[arg(long)]
    stats: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,

    #[command(flatten)]
    network: NetworkOptions,

    #[command(flatten)]
    limits: LimitOptions,
}

impl DoOptions {
    pub fn into_spec(self, isolation: IsolationOptions) -> Result<SandboxSpec> {
        let cwd = env::current_dir().to("find the current folder")?;
        let caller = Caller { cwd, home: env::var_os("HOME").map(PathBuf::from) };
        let mut layout = Layout::new(&self.mounts, &caller)?;
        let (uid, gid) = match &self.user {
            Some(text) => user::resolve(text, self.mounts.root())?,
            None => (Uid::ROOT, Gid::ROOT),
        };
        let env = self.environment(&layout.home)?;
        if let Some(notice) = layout.notice.take().filter(|_| self.cwd.is_none()) {
            crate::tell(&notice);
        }
        let network = Network::from(self.network);
        // With no resolver, a query to loopback is still sent, so that its refusal can name it. The
        // C library sends it there too if the file is missing.
        let is_closed =
            matches!(&network, Network::Guarded { policy, .. } if policy.allows_nothing());
        let source = if is_closed { Source::Replacement } else { Source::Text };
        layout.edit("/etc/resolv.conf", source(format!("nameserver {RESOLVER_IP}\n")));
        // Programs such as git look the machine's own name up, which must not count as a refusal.
        layout.edit("/etc/hosts", Source::Addition(format!("\n127.0.1.1 {HOSTNAME}\n")));
        let limits = Limits::from(self.limits);
        if limits.of_group() != GroupLimits::default() {
            show_cgroup(&mut layout.mounts);
        }
        let args = self.command.into_iter().map(OsString::into_vec).collect();
        let command = Process {
            args,
            env,
            cwd: caller.cwd.join(self.cwd.unwrap_or_default()),
            makes_cwd: true,
            uid: uid.0,
            gid: gid.0,
            ignored: ignored_signals().0,
            ..Process::default()
        };
        Ok(SandboxSpec {
            platform: isolation.platform(),
            command,
            manner: Manner::Job,
            domain_name: None,
            settings: Vec::new(),
            hostname: HOSTNAME.into(),
            mounts: layout.mounts,
            network,
            limits,
            spill: spill_folder(),
            strace: self.strace,
            stats: self.stats,
            allow_weak_confinement: isolation.allow_weak_confinement,
        })
    }

    fn environment(&self, home: &Path) -> Result<Vec<Vec<u8>>> {
        // The host's PATH says nothing about where another root keeps its programs.
        let path = env::var_os("PATH").filter(|_| self.mounts.rootfs.is_none());
        let mut variables: Vec<(&[u8], Option<OsString>)> = vec![
            (b"PATH", Some(path.unwrap_or(STANDARD_PATH.into()))),
            (b"HOME", Some(home.into())),
            (b"TERM", env::var_os("TERM")),
            (b"LANG", env::var_os("LANG")),
        ];
        for setting in &self.env {
            let mut parts = setting.as_bytes().splitn(2, |&byte| byte == b'=');
            let Some(name) = parts.next().filter(|name| !name.is_empty()) else {
                let setting = setting.display();
                return Err(Failure::new(format_args!("cannot use --env {setting}: no name")));
            };
            let value = parts.next().map(|value| OsStr::from_bytes(value).into());
            variables.retain(|(other, _)| *other != name);
            variables.push((name, value.or_else(|| env::var_os(OsStr::from_bytes(name)))));
        }
        let assign = |(name, value): (_, Option<OsString>)| {
            Some([name, &b"="[..], value?.as_bytes()].concat())
        };
        Ok(variables.into_iter().filter_map(assign).collect())
    }
}
