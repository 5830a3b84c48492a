//! Reads what the overlays hold from a Sentry that may have been taken over.
//!
//! It can claim any change that the guest could have made, and no other. What it can make the
//! launcher spend is bounded: memory by [`MOST_MEMORY`], disk by `--disk`, and time by the data.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use ravelin_sentry::fs::kept::{MAX_PATH, Matter, Meta, Record};
use ravelin_sentry::vfs::CHUNK;

use super::scope::Scope;
use super::wire::{Frame, nonsense};
use crate::changes::blobs::Blobs;
use crate::changes::data::Digest;
use crate::changes::entry::{Content, Version};
use crate::changes::name::Name;
use crate::failure::{Attempt, Result};

/// What all records may take here, each with its paths.
const MOST_MEMORY: u64 = 1 << 30;
const RECORD_COST: usize = 256;

/// The Sentry may keep the launcher waiting for this long, and a little more for each byte.
const PATIENCE: Duration = Duration::from_secs(60);
const PATIENCE_PER_BYTE: Duration = Duration::from_micros(2);

/// What one overlay holds.
#[derive(Default)]
pub struct Tree {
    /// With `None`, the host's file is gone.
    pub files: BTreeMap<Name, Option<Version>>,
    /// For what began as a host file: its path, and its mode at the time.
    pub origins: BTreeMap<Name, (Name, u32)>,
    /// Each stands for the host's file at this path, and for its other names.
    pub linked: Vec<(Name, Version)>,
    /// What is not kept, and why. The host's file at such a path stays as it is.
    pub left_out: Vec<(Name, String)>,
}

impl Tree {
    /// Whether it is a folder that still shows what the host has at its path.
    pub fn is_in_place(&self, path: &Name) -> bool {
        self.is_folder(path) && self.origins.get(path).is_some_and(|(origin, _)| origin == path)
    }

    pub fn is_folder(&self, path: &Name) -> bool {
        matches!(self.files.get(path), Some(Some(version)) if version.is_folder())
    }
}

pub struct Receiver<'a> {
    input: BufReader<Hurried<'a>>,
    /// It has been read, to find the end of a file's data.
    ahead: Option<Frame>,
    blobs: &'a mut Blobs,
    /// Of this overlay's files, for their other names.
    contents: HashMap<Meta, Content>,
    memory: u64,
    disk: u64,
}

impl<'a> Receiver<'a> {
    pub fn new(sentry: &'a UnixStream, disk: Option<u64>, blobs: &'a mut Blobs) -> Self {
        let input = BufReader::with_capacity(CHUNK, Hurried { sentry, patience: PATIENCE });
        // A file that stands for a hard link of the host's may be sent twice.
        let disk = disk.map_or(u64::MAX, |limit| limit.saturating_mul(2));
        Self { input, ahead: None, blobs, contents: HashMap::new(), memory: MOST_MEMORY, disk }
    }

    pub fn receive(mut self, scope: &Scope) -> Result<Vec<Tree>> {
        // If it has gone, reading says so.
        let _ = self.input.get_mut().sentry.write_all(b"!");
        self.trees(scope).to("take the changes from the sandbox")
    }

    fn trees(&mut self, scope: &Scope) -> io::Result<Vec<Tree>> {
        let mut trees: Vec<Tree> = Vec::new();
        loop {
            let (frame, count) = (self.frame()?, trees.len());
            match (frame, trees.last_mut()) {
                (Frame::End, _) if [0, scope.tops().len()].contains(&count) => return Ok(trees),
                (Frame::Failed(cause), _) => return Err(io::Error::other(format!("{cause:.200}"))),
                (Frame::Overlay, _) if count < scope.tops().len() => {
                    self.contents.clear();
                    trees.push(Tree::default());
                }
                (Frame::Name(record), Some(tree)) => self.name(tree, scope, count - 1, record)?,
                (Frame::Linked(Record { path, file: Some(file), .. }), Some(tree)) => {
                    let path = self.path(&scope.tops()[count - 1], &path)?;
                    tree.linked.extend(self.version(file)?.map(|version| (path, version)));
                }
                (Frame::TooLong, Some(tree)) => {
                    let path = self.path(&scope.tops()[count - 1], b"")?;
                    tree.left_out
                        .push((path, format!("a path in it is over {MAX_PATH} bytes long")));
                }
                _ => return Err(nonsense()),
            }
        }
    }

    fn name(&mut self, tree: &mut Tree, scope: &Scope, index: usize, it: Record) -> io::Result<()> {
        let top = &scope.tops()[index];
        let path = self.path(top, &it.path)?;
        let file = it.file.map(|file| self.version(file)).transpose()?;
        if scope.keeper(&path) != Some(index) {
            let is_hidden = scope.hides(index, &path) && file.is_some();
            tree.left_out.extend(is_hidden.then(|| (path, "it is hidden".into())));
            return Ok(());
        }
        if let Some(None) = file {
            tree.left_out.push((path, "it is too large for the changes folder".into()));
            return Ok(());
        }
        let is_new = tree.files.insert(path.clone(), file.flatten()).is_none();
        let folder = path.parent().filter(|_| path != *top).unwrap_or(top.clone());
        if let Some(origin) = it.origin {
            tree.origins.insert(path, (self.path(top, &origin.path)?, origin.mode));
        }
        if is_new && tree.is_folder(&folder) { Ok(()) } else { Err(nonsense()) }
    }

    fn path(&mut self, top: &Name, rest: &[u8]) -> io::Result<Name> {
        spend(&mut self.memory, RECORD_COST + rest.len())?;
        top.join(rest).ok_or_else(nonsense)
    }

    /// Gives nothing for a file that is larger than the host's file system allows.
    fn version(&mut self, (meta, matter): (Meta, Matter)) -> io::Result<Option<Version>> {
        let content = match matter {
            Matter::Nothing => Some(Content::Nothing),
            Matter::Device(device) => Some(Content::Device(device)),
            Matter::Target(target) => {
                spend(&mut self.memory, target.len())?;
                Some(Content::Target(target))
            }
            Matter::Blob { digest, size } if self.blobs.size(&Digest(digest)) == Some(size) => {
                Some(Content::Data { digest: Digest(digest), size })
            }
            Matter::Blob { .. } => return Err(nonsense()),
            Matter::Fresh { size } if i64::try_from(size).is_err() => return Err(nonsense()),
            Matter::Fresh { size } => {
                let content = self.data(size)?;
                self.contents.extend(content.clone().map(|it| (meta, it)));
                content
            }
            Matter::Same => self.contents.get(&meta).cloned(),
        };
        match content.map(|content| Version { meta, content }) {
            Some(version) if !version.is_sound() => Err(nonsense()),
            version => Ok(version),
        }
    }

    fn data(&mut self, size: u64) -> io::Result<Option<Content>> {
        let Self { input, ahead, blobs, disk, .. } = self;
        let mut buffer = Vec::new();
        let mut pour = |put: &mut dyn FnMut(u64, &[u8]) -> io::Result<()>| loop {
            match Frame::read(input)? {
                Frame::Data { offset, len } if (1..=CHUNK as u32).contains(&len) => {
                    buffer.resize(len as usize, 0);
                    input.read_exact(&mut buffer)?;
                    put(offset, &buffer)?;
                }
                frame => {
                    *ahead = Some(frame);
                    return Ok::<_, io::Error>(());
                }
            }
        };
        let mut has_begun = false;
        let added = blobs.add(size, |mut sink| {
            has_begun = true;
            pour(&mut |offset, bytes| {
                spend(disk, bytes.len()).and_then(|()| sink.put(offset, bytes))
            })?;
            sink.finish()
        });
        match added {
            Err(error) if !has_begun && error.kind() == io::ErrorKind::FileTooLarge => {
                pour(&mut |_, bytes| spend(disk, bytes.len())).map(|()| None)
            }
            added => added.map(Some),
        }
    }

    fn frame(&mut self) -> io::Result<Frame> {
        self.ahead.take().map_or_else(|| Frame::read(&mut self.input), Ok)
    }
}

fn spend(left: &mut u64, bytes: usize) -> io::Result<()> {
    *left = left.checked_sub(bytes as u64).ok_or_else(|| io::Error::other("there are too many"))?;
    Ok(())
}

/// Fails when the Sentry has gone, stalls or trickles.
struct Hurried<'a> {
    sentry: &'a UnixStream,
    patience: Duration,
}

impl Read for Hurried<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        use io::ErrorKind::{ConnectionReset, WouldBlock};
        let stalled = || io::Error::other("the Sentry does not answer");
        self.sentry.set_read_timeout(Some(self.patience)).map_err(|_| stalled())?;
        let began = Instant::now();
        match self.sentry.read(buffer) {
            Err(error) if error.kind() == WouldBlock => Err(stalled()),
            Err(error) if error.kind() != ConnectionReset => Err(error),
            Ok(0) | Err(_) => Err(io::Error::other("the Sentry has gone")),
            Ok(count) => {
                let earned = self.patience + PATIENCE_PER_BYTE * count as u32;
                self.patience = earned.saturating_sub(began.elapsed()).min(PATIENCE);
                Ok(count)
            }
        }
    }
}
