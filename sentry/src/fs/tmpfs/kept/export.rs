//! Lists what an overlay holds. No guest may be running.

use std::sync::Arc;

use foldhash::HashSet;
use ravelin_abi::time::Timespec;
use ravelin_abi::{Errno, Result};

use super::{MAX_PATH, Matter, Meta, Origin, Overlay, Record, Time};
use crate::fs::tmpfs::Contents;
use crate::fs::tmpfs::node::{Body, Node};
use crate::vfs::{CHUNK, Inode, with_scratch};

pub enum Piece<'a> {
    Name(Record),
    /// A file that stands for the host's at this path, under every name that the host has for that.
    Linked(Record),
    /// At this offset in the file of the last record.
    Data(u64, &'a [u8]),
    /// A path that is longer than [`MAX_PATH`].
    TooLong,
}

pub fn export(overlay: &Overlay, sink: &mut dyn FnMut(Piece) -> Result<()>) -> Result<()> {
    let mut export = Export { overlay, sink, sent: HashSet::default() };
    let mut path = Vec::new();
    export.file(&path, &overlay.root, Piece::Name)?;
    let mut folders = vec![(0, entries(&overlay.root)?)];
    while let Some((len, rest)) = folders.last_mut() {
        let Some((name, file)) = rest.next() else {
            folders.pop();
            continue;
        };
        path.truncate(*len);
        path.extend((*len > 0).then_some(b'/').iter().chain(&*name));
        match file {
            _ if path.len() > MAX_PATH => (export.sink)(Piece::TooLong)?,
            None => {
                (export.sink)(Piece::Name(Record { path: path.clone(), file: None, origin: None }))?
            }
            Some(file) => {
                export.file(&path, &file, Piece::Name)?;
                if file.is_directory() {
                    folders.push((path.len(), entries(&file)?));
                }
            }
        }
    }
    for file in Node::of(&overlay.root)?.lower.iter().flat_map(|lower| lower.linked()) {
        if let Some(Origin { path, .. }) = origin(&file)? {
            export.file(&path, &file, Piece::Linked)?;
        }
    }
    Ok(())
}

struct Export<'a> {
    overlay: &'a Overlay,
    sink: &'a mut dyn FnMut(Piece) -> Result<()>,
    /// The files whose data has been sent, if they have more names.
    sent: HashSet<Meta>,
}

impl Export<'_> {
    /// Leaves out a file that is still the same as the host's, which also means that it has not moved.
    fn file(
        &mut self,
        path: &[u8],
        inode: &Arc<Inode>,
        piece: fn(Record) -> Piece<'static>,
    ) -> Result<()> {
        let origin = origin(inode)?;
        let state = Node::of(inode)?.state.read();
        let Some(own) = state.attributes else { return Ok(()) };
        let was_mapped = matches!(&state.body, Body::File(contents) if contents.was_mapped());
        if origin.is_some() && !inode.is_directory() && !state.is_touched && !was_mapped {
            return Ok(());
        }
        let (uid, gid) = self.overlay.owner;
        let meta = Meta {
            mode: inode.kind() as u32 | own.mode.bits(),
            uid: (own.uid != uid).then_some(own.uid.0),
            gid: (own.gid != gid).then_some(own.gid.0),
            modified: time(own.modified),
            changed: time(own.changed),
            number: inode.number(),
        };
        let matter = match &state.body {
            Body::Lower => return Ok(()),
            Body::File(_) if own.links > 1 && !self.sent.insert(meta) => Matter::Same,
            Body::File(contents) => Matter::Fresh { size: contents.size() },
            Body::Kept(blob) => Matter::Blob { digest: blob.digest, size: own.size },
            Body::Symlink(target) => Matter::Target(target.to_vec()),
            Body::Special if inode.kind().is_device() => Matter::Device(own.device.encode() as u32),
            Body::Special | Body::Directory(_) => Matter::Nothing,
        };
        let is_fresh = matches!(matter, Matter::Fresh { .. });
        (self.sink)(piece(Record { path: path.into(), file: Some((meta, matter)), origin }))?;
        match &state.body {
            Body::File(contents) if is_fresh => self.data(contents),
            _ => Ok(()),
        }
    }

    fn data(&mut self, contents: &Contents) -> Result<()> {
        with_scratch(contents.size().min(CHUNK as u64) as usize, |chunk| {
            let mut offset = 0;
            while offset < contents.size() {
                offset = match contents.next_extent(offset, false) {
                    Err(Errno::ENXIO) => break,
                    data => data?,
                };
                match contents.read(offset, chunk)? {
                    0 => break,
                    count => {
                        (self.sink)(Piece::Data(offset, &chunk[..count]))?;
                        offset += count as u64;
                    }
                }
            }
            Ok(())
        })
    }
}

type Entries = <crate::fs::tmpfs::directory::Entries as IntoIterator>::IntoIter;

fn entries(folder: &Inode) -> Result<Entries> {
    Ok(Node::of(folder)?.state.read().entries()?.clone().into_iter())
}

fn origin(inode: &Arc<Inode>) -> Result<Option<Origin>> {
    let Some(mode) = Node::of(inode)?.state.read().lower_mode else { return Ok(None) };
    let (mut names, mut at, mut len) = (Vec::new(), inode.clone(), 0);
    while let Some((parent, name)) = { Node::of(&at)?.state.read().origin.clone() } {
        len += name.len();
        if len > MAX_PATH {
            return Ok(None);
        }
        names.push(name);
        at = parent;
    }
    names.reverse();
    Ok(Some(Origin { path: names.join(&b'/'), mode: inode.kind() as u32 | mode.bits() }))
}

fn time(Timespec { sec, nsec }: Timespec) -> Time {
    (sec, nsec as u32)
}
