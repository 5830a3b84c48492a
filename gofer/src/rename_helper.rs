//! Renames and links across folders for a gofer under version 1 of Landlock, which forbids all such
//! operations.
//!
//! The helper is a process outside the gofer's Landlock domain. It can open nothing, and takes
//! requests only from the gofer, which has already applied the policy. In case the gofer is
//! compromised, the helper checks what a later Landlock would: that the source and the destination
//! are in the same writable grant.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::fs::{self, AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, RecvFlags, SendFlags};
use serde::{Deserialize, Serialize};

use crate::server::fd_links::{current_path, link_of};
use crate::{Policy, Rights, scm_rights};

/// Room for two names.
const MAX_MESSAGE: usize = 1024;

/// A request to the helper. It comes with two descriptors: the source, and the folder of the new
/// name.
#[derive(Serialize, Deserialize)]
enum Operation<'a> {
    /// The source is the folder of the old name.
    Rename { from: &'a [u8], to: &'a [u8], flags: u32 },
    /// The source is the file.
    Link { to: &'a [u8] },
}

/// Renames and links for a gofer: directly, or through the helper if the host refuses with `EXDEV`.
#[derive(Default)]
pub(crate) struct Renamer {
    pub helper: Option<OwnedFd>,
}

impl Renamer {
    pub fn rename(
        &self,
        (source, from): (impl AsFd, &[u8]),
        (folder, to): (impl AsFd, &[u8]),
        flags: RenameFlags,
    ) -> Result<()> {
        let operation = Operation::Rename { from, to, flags: flags.bits() };
        self.run(&operation, [source.as_fd(), folder.as_fd()])
    }

    pub fn link(&self, file: impl AsFd, (folder, to): (impl AsFd, &[u8])) -> Result<()> {
        self.run(&Operation::Link { to }, [file.as_fd(), folder.as_fd()])
    }

    fn run(&self, operation: &Operation, ends: [BorrowedFd; 2]) -> Result<()> {
        match (operation.carry_out(ends), &self.helper) {
            (Err(Errno::XDEV), Some(helper)) => ask(helper.as_fd(), operation, ends),
            (done, _) => done,
        }
    }
}

fn ask(helper: BorrowedFd, operation: &Operation, ends: [BorrowedFd; 2]) -> Result<()> {
    let mut reply = [0; size_of::<i32>()];
    let received =
        scm_rights::send(helper, &ravelin_wire::encode(operation), &ends, SendFlags::empty())
            .and_then(|()| retry_on_intr(|| net::recv(helper, &mut reply, RecvFlags::empty())));
    match (received, i32::from_ne_bytes(reply)) {
        (Ok((0, _)) | Err(_), _) => Err(Errno::IO),
        (_, 0) => Ok(()),
        (_, error) => Err(Errno::from_raw_os_error(error)),
    }
}

impl Operation<'_> {
    fn carry_out(&self, [source, folder]: [BorrowedFd; 2]) -> Result<()> {
        match *self {
            Self::Rename { from, to, flags } => {
                fs::renameat_with(source, from, folder, to, RenameFlags::from_bits_retain(flags))
            }
            Self::Link { to } => {
                let (links, link) = link_of(source);
                fs::linkat(links, link, folder, to, AtFlags::SYMLINK_FOLLOW)
            }
        }
    }

    /// Whether the operation stays within the folders that come with it, and creates no whiteout
    /// device.
    fn is_plain(&self) -> bool {
        let is_name = |name: &[u8]| !name.contains(&b'/');
        let allowed = RenameFlags::NOREPLACE | RenameFlags::EXCHANGE;
        match *self {
            Self::Rename { from, to, flags } => {
                is_name(from) && is_name(to) && flags & !allowed.bits() == 0
            }
            Self::Link { to } => is_name(to),
        }
    }
}

/// The helper's side.
pub struct RenameHelper {
    /// The roots of the writable grants.
    roots: Vec<OwnedFd>,
}

impl RenameHelper {
    pub fn new(policy: &Policy) -> Self {
        let writable = policy.grants.iter().filter(|grant| grant.rights == Rights::Write);
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Self { roots: writable.flat_map(|it| fs::open(&it.path, flags, Mode::empty())).collect() }
    }

    /// Answers requests until the gofer closes its end.
    pub fn serve(&self, socket: BorrowedFd) -> std::io::Result<()> {
        loop {
            let mut request = [0; MAX_MESSAGE];
            let done = match scm_rights::receive(socket, &mut request) {
                Ok((0, _)) | Err(Errno::CONNRESET) => return Ok(()),
                Ok((len, ends)) => self.answer(&request[..len], &ends),
                Err(Errno::MSGSIZE) => Err(Errno::INVAL),
                Err(error) => return Err(error.into()),
            };
            let error = done.err().map_or(0, Errno::raw_os_error);
            // If the gofer has gone, the next receive detects that.
            let _ = retry_on_intr(|| rustix::io::write(socket, &error.to_ne_bytes()));
        }
    }

    fn answer(&self, request: &[u8], ends: &[OwnedFd]) -> Result<()> {
        let operation = postcard::from_bytes(request).ok().filter(Operation::is_plain);
        let (Some(operation), [source, folder]) = (operation, ends) else {
            return Err(Errno::INVAL);
        };
        // For a path that is too long for the host to report, give the error on which programs copy
        // instead.
        let path = |file| current_path(file).map_err(|_| Errno::XDEV);
        let paths = [path(source)?, path(folder)?];
        let holds_both = |root: PathBuf| paths.iter().all(|path| path.starts_with(&root));
        match self.roots.iter().flat_map(current_path).any(holds_both) {
            true => operation.carry_out([source.as_fd(), folder.as_fd()]),
            false => Err(Errno::XDEV),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{File, create_dir_all, write};

    use super::*;
    use crate::Grant;

    #[test]
    fn the_helper_moves_nothing_into_or_out_of_a_writable_grant() {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        for folder in ["rw/a", "rw/b", "rw2", "ro", "rw-not"] {
            create_dir_all(top.join(folder)).unwrap();
            write(top.join(folder).join("file"), folder).unwrap();
        }
        let grants = [("rw", Rights::Write), ("rw2", Rights::Write), ("ro", Rights::Read)];
        let grants = grants.map(|(name, rights)| Grant::new(top.join(name), rights)).into();
        let helper = RenameHelper::new(&Policy { grants, ..Policy::default() });
        let (ours, theirs) = ravelin_wire::socket_pair().unwrap();
        let server = std::thread::spawn(move || helper.serve(theirs.as_fd()));
        let asks = |operation, ends: [&str; 2]| {
            let [source, folder] = ends.map(|it| File::open(top.join(it)).unwrap());
            ask(ours.as_fd(), &operation, [source.as_fd(), folder.as_fd()])
        };
        let rename = |from, to| Operation::Rename { from, to, flags: 0 };

        for other in ["ro", "rw2", "rw-not"] {
            assert_eq!(asks(rename(b"file", b"new"), [other, "rw/a"]), Err(Errno::XDEV));
            assert_eq!(asks(rename(b"file", b"new"), ["rw/a", other]), Err(Errno::XDEV));
            let (link, file) = (Operation::Link { to: b"new" }, format!("{other}/file"));
            assert_eq!(asks(link, [&file, "rw/a"]), Err(Errno::XDEV));
        }
        let flags = RenameFlags::WHITEOUT.bits();
        for operation in [
            rename(b"../../ro/file", b"new"),
            rename(b"file", b"../../ro/new"),
            Operation::Link { to: b"../../ro/new" },
            Operation::Rename { from: b"file", to: b"new", flags },
        ] {
            assert_eq!(asks(operation, ["rw/a", "rw/b"]), Err(Errno::INVAL));
        }
        assert_eq!(asks(rename(b"file", b"new"), ["rw/a", "rw/b"]), Ok(()));
        assert_eq!(asks(rename(b"file", b"new"), ["rw/a", "rw/b"]), Err(Errno::NOENT));
        assert_eq!(asks(Operation::Link { to: b"link" }, ["rw/b/new", "rw"]), Ok(()));
        assert_eq!(std::fs::read(top.join("rw/link")).unwrap(), b"rw/a");
        drop(ours);
        server.join().unwrap().unwrap();
    }
}
