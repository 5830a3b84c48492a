//! The folder in which one server keeps paused sandboxes and snapshots, and the limit on its size.
//!
//! It lies in Ravelin's store, which no guest sees. The server keeps it locked, so no other server runs
//! its sandboxes. Only the replicas of a cluster share one. All functions here wait for the disk.

mod files;
mod image;
mod index;
mod record;

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use ravelin_sandbox::Draft;
use ravelin_spec::failure::{Attempt, Cause, Failure, Result};
use ravelin_spec::quantity::show_size;
use ravelin_spec::{store_folder, tell};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::block_in_place;

pub use self::files::{
    lock_file, make_private, names_in, parse_versioned, read_versioned, replace_file,
};
pub use self::image::{Image, Saved};
use self::index::Index;
pub use self::index::{Kept, Subject};
pub use self::record::{InputRecord, ProcessRecord, Record, Role, SandboxRecord};
use crate::config::DEFAULT_TENANT;
use crate::http::Upload;
use crate::sync::lock;
use crate::{error, secret};

/// The folders that each tenant has.
pub const SECRETS: &str = "secrets";
pub const TEMPLATES: &str = "templates";
pub const UPLOADS: &str = "uploads";
pub const VOLUMES: &str = "volumes";
/// Has the folders of all tenants but the default one.
const TENANTS: &str = "tenants";
/// Has what the replicas of a cluster know of each other.
const CLUSTER: &str = "cluster";
const NOT_IMAGES: [&str; 6] = [SECRETS, TEMPLATES, UPLOADS, VOLUMES, TENANTS, CLUSTER];

/// The size of an image is known only once it is written, so only a few are written at once.
const MOST_SAVES: usize = 4;
/// What is left free on the disk: this much, or a twentieth of the disk if that is less.
const RESERVE: u64 = 1 << 30;

pub struct Store {
    folder: PathBuf,
    /// In a cluster, the folder of this replica. What is not finished is in there.
    private: Option<PathBuf>,
    claim: Claim,
    most: u64,
    index: Mutex<Index>,
    charges: Arc<Charges>,
    saves: Semaphore,
}

enum Claim {
    Lasting {
        _lock: File,
    },
    /// The folder goes with the server. If that is killed, the next server deletes it.
    Temporary {
        _draft: Draft,
    },
}

/// Which limits an image is subject to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bound {
    /// `--max-saved`, the tenant's `max-saved`, and the reserve of the disk.
    Quota,
    /// Only the reserve. The image lasts for one request, and does not count as used.
    Reserve,
    /// None, since the sandbox would otherwise be lost.
    None,
}

/// Whose sandbox is saved.
#[derive(Clone)]
pub struct Payer {
    pub sandbox_id: String,
    pub tenant: String,
    /// The most disk that the tenant may take.
    pub most: Option<u64>,
}

/// An image that is being written.
pub struct NewImage {
    pub draft: Draft,
    name: String,
    store: Arc<Store>,
    bound: Bound,
    payer: Payer,
    charge: Charge,
}

/// For each tenant, the bytes of its images that are not kept yet.
type Charges = Mutex<BTreeMap<String, u64>>;

/// Bytes that count as used until this is dropped.
#[derive(Default)]
struct Charge {
    all: Arc<Charges>,
    tenant: String,
    bytes: u64,
}

impl Store {
    /// Waits while another server has the folder of this `instance`. Without a name, it is temporary.
    pub fn open(instance: Option<&str>, most: u64) -> Result<Self> {
        let parent = parent()?;
        // This also deletes the temporary folders of servers that were killed.
        let draft = Draft::within(&parent)?;
        let store = match instance.map(|name| parent.join(name)) {
            Some(folder) => {
                Self::new(Claim::Lasting { _lock: claim(&folder, false)? }, folder, most)
            }
            None => {
                let folder = draft.path().to_owned();
                Self::new(Claim::Temporary { _draft: draft }, folder, most)
            }
        };
        store.remove_litter().map(|()| store)
    }

    /// As [`Self::open`], for one of several replicas. `join` gets the cluster's folder, and returns the
    /// replica's own.
    pub fn share<T>(
        instance: &str,
        most: u64,
        join: impl FnOnce(PathBuf) -> Result<(PathBuf, T)>,
    ) -> Result<(Self, T)> {
        let folder = parent()?.join(instance);
        let mut store = Self::new(Claim::Lasting { _lock: claim(&folder, true)? }, folder, most);
        let (private, joined) = join(store.folder.join(CLUSTER))?;
        store.private = Some(private);
        Ok((store, joined))
    }

    fn new(claim: Claim, folder: PathBuf, most: u64) -> Self {
        let ((index, charges), saves) = (Default::default(), Semaphore::new(MOST_SAVES));
        Self { folder, private: None, claim, most, index, charges, saves }
    }

    /// Deletes what an earlier server has left half made, and all that an earlier cluster knew.
    fn remove_litter(&self) -> Result<()> {
        let action = || format!("list {}", self.folder.display());
        for entry in fs::read_dir(&self.folder).to(action())? {
            let folder = entry.to(action())?.path();
            let is_image = !NOT_IMAGES.iter().any(|it| folder.ends_with(it));
            if folder.ends_with(CLUSTER) || (is_image && !image::has_record(&folder)) {
                // The next server tries again.
                let _ = fs::remove_dir_all(folder);
            }
        }
        Ok(())
    }

    /// Whether a later server will find what is saved here.
    pub fn is_lasting(&self) -> bool {
        matches!(self.claim, Claim::Lasting { .. })
    }

    /// The path of one of a tenant's folders. It need not exist.
    pub fn place(&self, tenant: &str, name: &str) -> PathBuf {
        match tenant {
            DEFAULT_TENANT => self.folder.join(name),
            _ => self.folder.join(TENANTS).join(tenant).join(name),
        }
    }

    /// In a cluster, the file with which replicas take turns at a tenant's things.
    pub fn revision_file(&self, tenant: &str) -> Result<Option<PathBuf>> {
        let folder = self.private.as_ref().map(|_| self.folder.join(CLUSTER).join(TENANTS));
        folder.map(|it| make_private(&it).map(|_| it.join(tenant))).transpose()
    }

    /// In a cluster, the folder whose files no other replica takes for abandoned while this one runs.
    pub fn private_folder(&self) -> Option<&Path> {
        self.private.as_deref()
    }

    /// Writes `upload` to a file in the store, as far as the disk's reserve allows.
    pub async fn receive(&self, mut upload: Upload, mut file: &File) -> error::Result<()> {
        let mut size = 0;
        while let Some(piece) = upload.next().await? {
            size += piece.len() as u64;
            block_in_place(|| {
                self.check_disk(size, piece.len() as u64)?;
                file.write_all(&piece).to("store the upload")
            })?;
        }
        Ok(block_in_place(|| file.sync_all())?)
    }

    /// The bytes that count towards a tenant's limit, or with `None` towards the server's.
    pub fn used(&self, tenant: Option<&str>) -> Result<u64> {
        let kept =
            self.kept()?.into_iter().filter(|it| tenant.is_none_or(|name| it.belongs_to(name)));
        let charges = lock(&self.charges);
        let charges = charges.iter().filter(|it| tenant.is_none_or(|name| it.0 == name));
        Ok(kept.map(|it| it.size).chain(charges.map(|it| *it.1)).sum())
    }

    /// Is held while an image is written.
    pub async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        self.saves.acquire().await.ok()
    }

    /// Fails unless there is room for about `size` bytes.
    pub fn begin(self: &Arc<Self>, size: u64, bound: Bound, payer: Payer) -> Result<NewImage> {
        // The figure comes from a Sentry, and the sum must not overflow.
        let charge = self.charge(size.min(self.most.saturating_add(1)).min(1 << 50), bound, &payer);
        self.check_room(bound, &payer, size, size)?;
        let name = format!("{}-{}", payer.sandbox_id, secret::random_hex(8));
        let draft = Draft::new(self.private.as_ref().unwrap_or(&self.folder).join(&name))?;
        Ok(NewImage { draft, name, store: self.clone(), bound, payer, charge })
    }

    /// One that has no `charge` is kept.
    fn image(&self, name: &str, charge: Option<Charge>) -> Image {
        let private = self.private.as_ref().unwrap_or(&self.folder).join(name);
        Image { home: self.folder.join(name), private, charge: charge.into() }
    }

    fn charge(&self, bytes: u64, bound: Bound, payer: &Payer) -> Charge {
        let bytes = if bound == Bound::Reserve { 0 } else { bytes };
        *lock(&self.charges).entry(payer.tenant.clone()).or_default() += bytes;
        Charge { all: self.charges.clone(), tenant: payer.tenant.clone(), bytes }
    }

    /// For an image of `size` bytes that has been charged, and of which some are still `unwritten`.
    fn check_room(&self, bound: Bound, payer: &Payer, size: u64, unwritten: u64) -> Result<()> {
        let advice = "delete snapshots or paused sandboxes";
        if bound == Bound::Quota {
            if let Some(most) = payer.most
                && self.used(Some(&payer.tenant))? > most
            {
                let cause = format!("this key may keep at most {}; {advice}", show_size(most));
                return Err(no_room(size, &cause));
            } else if self.used(None)? > self.most {
                let most = show_size(self.most);
                let cause =
                    format!("the server keeps at most {most}; {advice}, or raise --max-saved");
                return Err(no_room(size, &cause));
            }
        }
        if bound == Bound::None { Ok(()) } else { self.check_disk(size, unwritten) }
    }

    fn check_disk(&self, size: u64, unwritten: u64) -> Result<()> {
        let disk = rustix::fs::statvfs(&self.folder).to("measure the server's disk")?;
        let (free, total) = (disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize);
        match total > 0 && free < unwritten.saturating_add(RESERVE.min(total / 20)) {
            true => Err(no_room(size, "the server's disk is nearly full")),
            false => Ok(()),
        }
    }
}

impl Drop for Store {
    /// The draft would delete its folder by recursion, which is not safe for what guests have made.
    fn drop(&mut self) {
        if !self.is_lasting() {
            for name in [VOLUMES, TENANTS] {
                let _ = ravelin_host::remove_tree(&self.folder.join(name));
            }
        }
    }
}

impl NewImage {
    /// `kernel` has been saved in the draft. Its `record` counts towards the size.
    pub fn finish(self, record: Record, kernel: &ravelin_sandbox::Sandbox) -> Result<Saved> {
        let Self { draft, name, store, bound, payer, charge: estimate } = self;
        draft.publish()?;
        let image = store.image(&name, Some(estimate));
        [&image.home, &image.private].into_iter().try_for_each(|it| kernel.keep_image_for(it))?;
        let size = image::size_of(&image.private).to("measure what was saved")?;
        let size = size + serde_json::to_vec(&record).map_or(0, |it| it.len() as u64);
        *lock(&image.charge) = Some(store.charge(size, bound, &payer));
        store.check_room(bound, &payer, size, 0)?;
        Ok(Saved { image: image.into(), record })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        lock(&self.all).get_mut(&self.tenant).into_iter().for_each(|it| *it -= self.bytes);
    }
}

/// The error for a request that needs a store, in a server that has none.
pub fn missing() -> error::Error {
    error::Kind::NotServed.because("the server has no folder to save in; set its RAVELIN_HOME")
}

fn no_room(size: u64, cause: &str) -> Failure {
    let size = show_size(size.div_ceil(1 << 20).saturating_mul(1 << 20));
    Cause::NoSpace.because(format_args!("it takes about {size} on disk, and {cause}"))
}

/// The folder that has those of all instances.
fn parent() -> Result<PathBuf> {
    let missing = || Failure::new("cannot find the store: neither RAVELIN_HOME nor HOME is set");
    let parent = store_folder().ok_or_else(missing)?.join("serve");
    make_private(&parent).map(|_| parent)
}

fn claim(folder: &Path, is_shared: bool) -> Result<File> {
    let (file, path) = (make_private(folder)?, folder.display());
    let locked = match if is_shared { file.try_lock_shared() } else { file.try_lock() } {
        // During an upgrade, the old server may still be parking its sandboxes.
        Err(TryLockError::WouldBlock) => {
            tell(&format!(
                "waiting for the server that has {path} to end; to run both, give one another --instance"
            ));
            if is_shared { file.lock_shared() } else { file.lock() }
        }
        locked => locked.map_err(Into::into),
    };
    locked.to(format_args!("lock {path}")).map(|()| file)
}
