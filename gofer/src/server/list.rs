//! Lists directories, with the attributes of their entries.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::fs::{FileType, RawDir, SeekFrom};
use rustix::io::{Errno, Result};

use super::Server;
use super::held_names::{self, Held};
use super::read::{open_directory, target};
use super::resolve::Located;
use crate::protocol::{At, Id, MAX_FDS, MAX_MESSAGE};
use crate::{Listed, Listing};

/// The most that an entry takes on the wire besides its name and target.
const ENTRY_OVERHEAD: usize = 160;
/// A listing stops at this size, which leaves room for one more entry of any size.
const LISTING_SIZE: usize = MAX_MESSAGE - 8 * 1024;

/// An entry of a listing that is being made.
struct Row {
    listed: Listed,
    is_held: bool,
    fd: Option<OwnedFd>,
}

impl Server {
    pub(super) fn list(&mut self, id: Id, cookie: u64) -> Result<Listing> {
        let directory = self.listable(id)?;
        if directory.place.opaque {
            return Ok(Listing::default());
        }
        Ok(directory.list(&open_directory(&directory)?, cookie, 0)?.0)
    }

    /// The directory of a handle, if the policy lets the Sentry list it.
    pub(super) fn listable(&mut self, id: Id) -> Result<Located> {
        let directory = self.locate(At { handle: id, name: b"" })?;
        directory.check_listable().and(Ok(directory))
    }
}

impl Located {
    pub fn check_listable(&self) -> Result<()> {
        match self.stat.is_directory() {
            true if self.place.allows_reading(&self.stat) => Ok(()),
            true => Err(Errno::ACCESS),
            false => Err(Errno::NOTDIR),
        }
    }

    /// Lists a part of this directory through `unread`, a descriptor of it that is at its start.
    /// Also opens up to `files` regular files for reading, and returns each with its index.
    pub fn list(
        &self,
        unread: &OwnedFd,
        cookie: u64,
        files: usize,
    ) -> Result<(Listing, Vec<(usize, OwnedFd)>)> {
        if cookie != 0 {
            rustix::fs::seek(unread, SeekFrom::Start(cookie))?;
        }
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut entries = RawDir::new(unread, &mut buffer);
        let (mut rows, mut next, mut size) = (Vec::new(), None, 0);
        let mut files = files.min(MAX_FDS);
        while let Some(entry) = entries.next().transpose()? {
            let opens = files > 0 && entry.file_type() == FileType::RegularFile;
            // Skip entries that are hidden or already gone, and `.` and `..`.
            let Ok(row) = self.row(entry.file_name().to_bytes(), opens) else { continue };
            files -= usize::from(row.fd.is_some());
            let Listed { name, target, .. } = &row.listed;
            size += ENTRY_OVERHEAD + name.len() + target.as_ref().map_or(0, Vec::len);
            rows.push(row);
            if size >= LISTING_SIZE {
                next = Some(entry.next_entry_cookie());
                break;
            }
        }
        // If a file has both a held version and the host's, list only the one that the guest sees.
        if cookie != 0 || next.is_some() || rows.iter().any(|row| row.is_held) {
            rows.retain(|row| row.is_held == (self.held(&row.listed.name) == Held::Seen));
        }
        let opened = rows.iter_mut().enumerate();
        let opened = opened.filter_map(|(index, row)| Some((index, row.fd.take()?))).collect();
        Ok((Listing { entries: rows.into_iter().map(|row| row.listed).collect(), next }, opened))
    }

    /// Opening a file gives its attributes too, so the host looks its name up only once.
    fn row(&self, stored: &[u8], opens: bool) -> Result<Row> {
        let held = held_names::shown(stored).filter(|_| self.place.holds_back());
        let name = held.unwrap_or(stored);
        let (stat, fd) = match opens.then(|| self.open_at_once(name, stored)) {
            Some(Ok((stat, fd))) => (stat, Some(fd)),
            _ => {
                let (path, stat) = (self.place.join(name)?, self.stat_entry(stored)?);
                self.place.check_shown(&path, &stat)?;
                (stat, None)
            }
        };
        let listed = Listed { name: name.into(), stat, target: target(&self.fd, stored, &stat)? };
        Ok(Row { listed, is_held: held.is_some(), fd })
    }
}
