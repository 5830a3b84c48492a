//! The data in a changes folder: a file for each digest.
//!
//! Only those that the manifest lists count. Any other is left from a save that failed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::thread;

use ravelin_sentry::fs::kept::Time;
use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use super::data::{self, Digest, Sink};
use super::entry::Content;
use super::flush::Unflushed;
use super::host::{list, open_regular, time};

const UNFINISHED: &str = "new";
const MOST_SWEEPERS: usize = 16;
const LEAST_SHARE: usize = 64;

/// When each blob last changed. While that stays the same, a run need not read it to trust it.
pub type Stamps = BTreeMap<Digest, Time>;

pub struct Blobs {
    folder: File,
    /// The size and the stamp of each that is whole.
    known: HashMap<Digest, (u64, Time)>,
    unflushed: Unflushed,
}

impl Blobs {
    /// While this lives, no other process sweeps the folder.
    pub fn open(folder: File) -> io::Result<Self> {
        fs::flock(&folder, FlockOperation::LockShared)?;
        Ok(Self { folder, known: HashMap::new(), unflushed: Unflushed::default() })
    }

    pub fn size(&self, digest: &Digest) -> Option<u64> {
        Some(self.known.get(digest)?.0)
    }

    pub fn file(&self, digest: &Digest) -> io::Result<File> {
        open_regular(&self.folder, digest.name().as_bytes())
    }

    /// Accepts a blob that the manifest lists, if it is whole.
    pub fn check(&mut self, digest: Digest, size: u64, trusted: Option<Time>) -> io::Result<()> {
        let stat = fs::statat(&self.folder, digest.name(), AtFlags::SYMLINK_NOFOLLOW)?;
        let stamp = time(ravelin_gofer::Stat::from(stat).ctime);
        let known = self.known.insert(digest, (size, stamp)).map(|(_, stamp)| stamp).or(trusted);
        if stat.st_size as u64 != size {
            Err(io::Error::other("it has the wrong size"))
        } else if known != Some(stamp) {
            self.copy(digest, size, None)
        } else {
            Ok(())
        }
    }

    /// Fails unless what was read has the digest.
    pub fn copy(&self, digest: Digest, size: u64, to: Option<&File>) -> io::Result<()> {
        match Sink::new(size, to)?.drain(&self.file(&digest)?)? == digest {
            true => Ok(()),
            false => Err(io::Error::other("its contents have changed")),
        }
    }

    /// Gives nothing for binary data, and for a base that was not kept because it is binary.
    pub fn text(&self, digest: &Digest, size: u64) -> io::Result<Option<Vec<u8>>> {
        let (mut text, file) = (Vec::new(), self.size(digest).map(|_| self.file(digest)));
        match file.transpose()? {
            Some(file) if data::is_text(&file, size)? => file.take(size).read_to_end(&mut text)?,
            _ => return Ok(None),
        };
        Ok(Some(text))
    }

    /// Keeps the data that `fill` puts in.
    pub fn add(
        &mut self,
        size: u64,
        fill: impl FnOnce(Sink) -> io::Result<Digest>,
    ) -> io::Result<Content> {
        let file = (size > 0).then(|| create(&self.folder, UNFINISHED)).transpose()?;
        let digest = fill(Sink::new(size, file.as_ref())?)?;
        if let Some(file) = file.filter(|_| self.size(&digest).is_none()) {
            fs::renameat(&self.folder, UNFINISHED, &self.folder, digest.name())?;
            let stat = ravelin_gofer::Stat::from(fs::fstat(&file)?);
            self.known.insert(digest, (size, time(stat.ctime)));
            self.unflushed.add(file);
        }
        Ok(Content::Data { digest, size })
    }

    pub fn stamps(&self, wanted: BTreeSet<Digest>) -> Stamps {
        wanted.into_iter().filter_map(|it| Some((it, self.known.get(&it)?.1))).collect()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.unflushed.flush()?;
        self.folder.sync_all()
    }

    /// Removes all but `listed`, unless another process may be reading them. What stays does no harm.
    pub fn sweep(self, listed: &Stamps) {
        let is_alone = fs::flock(&self.folder, FlockOperation::NonBlockingLockExclusive).is_ok();
        let Some(Ok(mut spare)) = is_alone.then(|| list(&self.folder)) else { return };
        spare.retain(|name| match Digest::from_name(name) {
            Some(digest) => !listed.contains_key(&digest),
            None => name == UNFINISHED.as_bytes(),
        });
        let remove = |names: &[Vec<u8>]| {
            names.iter().for_each(|it| _ = fs::unlinkat(&self.folder, &it[..], AtFlags::empty()));
        };
        // A file system may wait for the disk at each removal, as ext4 does to discard the blocks.
        let mut shares = spare.chunks(spare.len().div_ceil(MOST_SWEEPERS).max(LEAST_SHARE));
        let own = shares.next().unwrap_or_default();
        thread::scope(|scope| {
            shares
                .for_each(|it| _ = thread::Builder::new().spawn_scoped(scope, move || remove(it)));
            remove(own);
        });
    }
}

/// A new, private file in place of any that has its name, which is never written through.
pub fn create(folder: impl AsFd, name: &str) -> io::Result<File> {
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
    let open = || fs::openat(&folder, name, flags, Mode::RUSR | Mode::WUSR);
    let made = match open() {
        Err(Errno::EXIST) => fs::unlinkat(&folder, name, AtFlags::empty()).and_then(|()| open()),
        made => made,
    };
    Ok(made?.into())
}
