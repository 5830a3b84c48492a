//! The mounts that the user names with `--cow`, `--ro` and `--rw`.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use ravelin_gofer::{Grant, Rights};

use super::paths::{normalize, resolve, symlink_chain};
use super::{Caller, Given, MountOptions, autorun};
use crate::failure::{Attempt, Result};
use crate::store::StoreGuard;
use crate::{Mount, Role, Source};

pub fn is_chosen(mount: &Mount) -> bool {
    matches!(mount.source, Source::Host(_) | Source::CopyOnWrite(_, Role::Chosen))
}

pub fn mounts(options: &MountOptions, caller: &Caller, store: &StoreGuard) -> Result<Vec<Mount>> {
    let mut mounts: Vec<Mount> = Vec::new();
    let copied = options.cow.iter().map(|text| ("cow", text, Rights::Read));
    let read_only = options.ro.iter().map(|text| ("ro", text, Rights::Read));
    let writable = options.rw.iter().map(|text| ("rw", text, Rights::Write));
    for (key, given, rights) in copied.chain(read_only).chain(writable) {
        let refuse = |cause| Err(given.refusal(key, cause));
        let (host, guest) = split(given);
        if host == "" {
            return refuse("the host path is empty");
        }
        let host = caller.cwd.join(host);
        let real = match host.canonicalize() {
            // `check_present` refuses a missing path, unless the path turns out to need no mount.
            Err(error) if rights == Rights::Write && error.kind() == ErrorKind::NotFound => {
                resolve(&host)
            }
            real => real.to(given.action(key))?,
        };
        // The guest starts at the current folder's real path, which `--rw "$PWD"` may not name.
        let holds_cwd = guest.is_none() && caller.cwd.starts_with(&real) && real != *"/";
        let guest = normalize(match guest {
            Some(guest) if guest.is_relative() => return refuse("the guest path must be absolute"),
            Some(guest) => guest,
            None => &host,
        });
        let is_copied = key == "cow";
        if is_copied && !real.is_dir() {
            return refuse("it is not a folder; show a single file with --ro");
        } else if real
            .metadata()
            .is_ok_and(|it| !it.is_dir() && !it.is_file() && !it.file_type().is_socket())
        {
            return refuse("it is not a folder, a regular file or a socket");
        } else if widens_writable_folder(&host, &real, options, caller) {
            return refuse(
                "it follows a symlink that a guest could have made in --rw; give the real path",
            );
        } else if real.starts_with("/proc") {
            return refuse("the host's /proc is never shown");
        } else if store.holds(&real) {
            return refuse(StoreGuard::REFUSAL);
        } else if guest == *"/" {
            return refuse("it would replace the root; use --rootfs, or give a guest path");
        } else if mounts.iter().any(|mount| mount.path == guest) {
            return refuse("another mount has the same guest path");
        }
        let alias = (holds_cwd && guest != real).then(|| real.clone());
        let grant = Grant { shares_locks: !is_copied, ..Grant::new(&real, rights) };
        if is_copied {
            // Two overlays of one folder would each have changes of their own.
            let link = alias.is_some().then(|| Mount::new(&guest, Source::Symlink(real)));
            let source = Source::CopyOnWrite(grant, Role::Chosen);
            mounts.extend(link.into_iter().chain([Mount::new(alias.unwrap_or(guest), source)]));
        } else {
            let show = |path| Mount::new(path, Source::Host(grant.clone()));
            mounts.extend(alias.into_iter().chain([guest]).map(show));
        }
    }
    Ok(mounts)
}

/// Whether the absolute `path` reaches `real` through a symlink in a `--rw`, and `real` is more than
/// that mount gives: a socket, or something outside it. An earlier guest could have made the symlink.
fn widens_writable_folder(
    path: &Path,
    real: &Path,
    options: &MountOptions,
    caller: &Caller,
) -> bool {
    if path == real {
        return false;
    }
    let mut links = symlink_chain(path);
    links.pop();
    let is_socket = real.metadata().is_ok_and(|it| it.file_type().is_socket());
    options.rw.iter().any(|given| {
        let folder = resolve(&caller.cwd.join(split(given).0));
        links.iter().any(|link| link.starts_with(&folder))
            && (is_socket || !real.starts_with(&folder))
    })
}

/// Fails if a `--rw` that is to be mounted is missing on the host.
pub fn check_present(mounts: &[Mount], options: &MountOptions, caller: &Caller) -> Result<()> {
    options.rw.iter().try_for_each(|given| {
        let host = caller.cwd.join(split(given).0);
        let is_mounted =
            || mounts.iter().filter_map(autorun::writable).any(|it| it == resolve(&host));
        match host.metadata() {
            Err(error) if is_mounted() => Err(error).to(given.action("rw")),
            _ => Ok(()),
        }
    })
}

/// `HOST[:GUEST]`.
pub fn split(mount: &Given) -> (&Path, Option<&Path>) {
    let parts = mount.text.as_bytes().splitn(2, |&byte| byte == b':');
    let mut paths = parts.map(|part| Path::new(OsStr::from_bytes(part)));
    (paths.next().unwrap_or(mount.path()), paths.next())
}

/// Under `--rw a --ro a/b`, the Sentry could go round its own mount and reach `b` through `a`.
pub fn freeze_nested(mounts: &mut [Mount]) {
    let host = |it: &Mount| Some(it.grant().filter(|it| it.rights != Rights::Write)?.path.clone());
    let read_only =
        Vec::from_iter(mounts.iter().filter_map(|it| Some((it.path.clone(), host(it)?))));
    for Mount { path, source } in mounts {
        let Source::Host(grant @ Grant { rights: Rights::Write, .. }) = source else { continue };
        for (guest, host) in &read_only {
            if guest.strip_prefix(&path).is_ok_and(|rest| resolve(&grant.path.join(rest)) == *host)
            {
                grant.read_only.push(host.clone());
            }
        }
    }
}
