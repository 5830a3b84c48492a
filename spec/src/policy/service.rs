//! How the sandboxes of `ravelin serve` differ from what their policy gives under `ravelin do`.

use std::env;
use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use ravelin_gofer::net::{BadSecret, Policy, Secret, Usage};
use ravelin_gofer::{Grant, Rights};
use serde::{Deserialize, Serialize};

use super::network::parse_rules;
use super::{Caller, Given, STANDARD_PATH, Spec};
use crate::accounts::USER;
use crate::failure::{Attempt, Cause, Result};
use crate::{Mount, Network, Oversight, ResolvedSpec, SandboxKind, Source};

/// What a server adds to the spec of a client's sandbox. Such a sandbox sees nothing of the server,
/// and has [a standard user](USER).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Service {
    /// Where the server listens, which the guest must not reach.
    pub address: Option<SocketAddr>,
    /// The folder of the server's templates, which the guest must not see or change.
    pub templates: Option<OsString>,
    /// The files with the server's keys, which the guest must not see. Their paths are absolute.
    pub key_files: Vec<OsString>,
    /// The client's own network rules.
    pub narrowing: Narrowing,
    /// What the server shows of its own store, such as volumes.
    pub folders: Vec<StoredFolder>,
    /// What the client wants done to the sandbox's requests.
    pub injections: Vec<Injection>,
}

/// A value in the launcher's environment, which the network gofer uses for `host`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Injection {
    /// The name of the variable that has the value.
    pub variable: String,
    /// A route, as for `--secret`.
    pub host: Option<String>,
    /// What is done with the value.
    pub usage: Usage,
}

impl Injection {
    fn secret(&self) -> Result<Secret> {
        let routes = self.host.iter().map(|it| it.parse()).collect::<Result<_, _>>();
        let routes = routes.map_err(|why: BadSecret| Cause::Invalid.because(why))?;
        Ok(Secret { variable: self.variable.clone(), routes, usage: self.usage.clone() })
    }
}

/// A folder in Ravelin's store, which no policy could name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredFolder {
    /// Where it is on the host.
    pub host: OsString,
    /// Where the guest sees it. The path is absolute, and has no `.` or `..`.
    pub guest: String,
    /// Whether the guest can change it.
    pub is_writable: bool,
}

impl StoredFolder {
    /// Fails if the folder would cover one of `mounts`, or its mount point would be made on the host.
    fn check_among(&self, mounts: &[Mount]) -> Result<()> {
        let path = Path::new(&self.guest);
        let has_image = mounts.iter().any(|it| matches!(it.source, Source::Image(_)));
        let clashes = |it: &&Mount| match it.source {
            // An image's `VOLUME` may be covered like its other folders.
            Source::Folder { .. } if has_image => false,
            Source::Folder { .. } => it.path != path && it.path.starts_with(path),
            Source::Host(_) | Source::Dev | Source::Proc | Source::Sys => {
                it.path.starts_with(path) || path.starts_with(&it.path)
            }
            _ => it.path.starts_with(path),
        };
        let Some(mount) = mounts.iter().find(clashes) else { return Ok(()) };
        let (path, other) = (path.display(), mount.path.display());
        Err(Cause::Invalid.because(format_args!("cannot mount at {path}: it overlaps {other}")))
    }

    /// Fails if the folder overlaps one of `mounts`.
    pub fn add_to(&self, mounts: &mut Vec<Mount>) -> Result<()> {
        self.check_among(mounts)?;
        let host = Path::new(&self.host);
        let host = host.canonicalize().to(format_args!("show {}", host.display()))?;
        let rights = if self.is_writable { Rights::Write } else { Rights::Read };
        let grant = Grant { shares_locks: self.is_writable, ..Grant::new(host, rights) };
        mounts.push(Mount::new(&self.guest, Source::Host(grant)));
        Ok(())
    }
}

/// Network rules by which a client narrows its template. What is allowed wins over what is denied.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Narrowing {
    /// Rules for what stays reachable.
    pub allowed: Vec<String>,
    /// Address ranges that become unreachable.
    pub denied: Vec<String>,
}

impl Service {
    pub(super) fn resolve(self, mut settings: Spec) -> Result<ResolvedSpec> {
        // Only a policy file has relative paths or a project.
        let cwd = if settings.sources.is_empty() { Ok("/".into()) } else { env::current_dir() };
        let cwd = cwd.to("find the current folder")?;
        let caller = Caller {
            cwd,
            shows_cwd: false,
            home: Some(USER.home.into()),
            search_path: None,
            working: None,
            has_fixed_project: false,
        };
        if settings.user.as_ref().is_none_or(|user| user.text == USER.name) {
            settings.user = Some(format!("{0}:{0}", USER.id).into());
        }
        if !settings.mounts.project {
            settings.cwd.get_or_insert(USER.home.into());
        }
        // Nothing of the server's own environment shows, unless the template asks for it.
        settings.mounts.no_tools = true;
        let standard = [&format!("PATH={STANDARD_PATH}"), "LANG=C.UTF-8", "TERM=dumb"];
        // An image has a PATH of its own.
        let standard = &standard[usize::from(settings.mounts.image.is_some())..];
        settings.env.splice(..0, standard.iter().map(Given::from));
        settings.sources.extend(self.templates.clone());

        settings.template = Default::default();
        let wants_project = settings.mounts.project;
        let (mut spec, _) = settings.resolve(Vec::new(), &caller)?;
        // A server has nobody to give the notice to.
        let shows_cwd = |it: &Mount| it.grant().is_some() && caller.cwd.starts_with(&it.path);
        if wants_project && !spec.mounts.iter().skip(1).any(shows_cwd) {
            return Err(Cause::Invalid.because(format_args!(
                "cannot use `project`: {} is never shown; start the server in a project's folder",
                caller.cwd.display()
            )));
        }
        spec.kind = SandboxKind::Service { has_standard_user: true };
        // Each user has a home of its own.
        spec.command.env.retain(|entry| *entry != format!("HOME={}", USER.home).as_bytes());
        // Root's home is private, unless the template shows something in it.
        let mut in_home = spec.mounts.iter_mut().filter(|it| it.path.starts_with("/root"));
        if let (Some(home), None) = (in_home.next(), in_home.next())
            && let Source::Folder { mode } = &mut home.source
        {
            *mode = 0o700;
        }
        // The server's home and its templates may lie in a system folder, and may hold secrets.
        let home = Caller::home().and_then(|it| it.canonicalize().ok());
        let private = [home, self.templates.map(PathBuf::from)];
        for mount in &mut spec.mounts {
            let Source::CopyOnWrite(grant, _) = &mut mount.source else { continue };
            let is_within =
                |path: &&PathBuf| path.parent().is_some_and(|it| it.starts_with(&grant.path));
            let hidden = private.iter().flatten().filter(is_within).filter(|it| !is_needed(it));
            grant.hidden.extend(hidden.cloned());
        }
        // A renewal may have led a symlink to another file.
        let keys = Vec::from_iter(self.key_files.iter().flat_map(std::fs::canonicalize));
        for grant in spec.mounts.iter_mut().filter_map(Mount::grant_mut) {
            grant.hidden.extend(keys.iter().filter(|it| it.starts_with(&grant.path)).cloned());
        }
        self.folders.iter().try_for_each(|it| it.add_to(&mut spec.mounts))?;
        if let Network::Guarded { policy, .. } = &mut spec.network
            && (!policy.allows_nothing() || spec.oversight.needs_approval())
        {
            self.narrowing.apply(policy, &mut spec.oversight)?;
            if let Some(server) = self.address {
                policy.deny_server(server, own_addresses()?);
            }
            policy
                .secrets
                .extend(self.injections.iter().map(Injection::secret).collect::<Result<Vec<_>>>()?);
        }
        for (name, value) in spec.network.trust_variables() {
            if !spec.command.env.iter().any(|it| it.starts_with(format!("{name}=").as_bytes())) {
                spec.command.env.push(format!("{name}={value}").into());
            }
        }
        Ok(spec)
    }
}

impl Narrowing {
    /// The rule that denies everything, IPv6 included.
    pub const EVERYTHING: &str = "0.0.0.0/0";

    /// Whether everything that is not allowed is denied.
    pub fn is_exclusive(&self) -> bool {
        self.denied.iter().any(|it| it == Self::EVERYTHING)
            || (self.denied.is_empty() && !self.allowed.is_empty())
    }

    fn apply(&self, policy: &mut Policy, oversight: &mut Oversight) -> Result<()> {
        let (allowed, denied) = (parse_rules(&self.allowed)?, parse_rules(&self.denied)?);
        if self.is_exclusive() {
            policy.keep_only(&allowed);
            // The hook could allow what the request has ruled out.
            oversight.hook = None;
        } else {
            policy.deny(&denied, &allowed);
        }
        Ok(())
    }
}

/// Service accounts have homes such as `/usr/sbin`.
fn is_needed(folder: &Path) -> bool {
    STANDARD_PATH.split(':').any(|it| Path::new(it).starts_with(folder))
}

fn own_addresses() -> Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs().to("list the host's addresses")?;
    let ip = |address: nix::sys::socket::SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
        v4.or(address.as_sockaddr_in6().map(|it| it.ip().into()))
    };
    Ok(addresses.filter_map(|it| ip(it.address?)).collect())
}
