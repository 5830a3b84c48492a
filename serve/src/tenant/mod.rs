//! Tenants: the holders of API keys. Each has its own sandboxes, templates, snapshots, secrets, volumes
//! and uploads, and a request reaches those only through the [`Tenant`] of its key.

mod key_file;
mod keys;
mod revision;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use ravelin_spec::failure;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

pub use self::keys::{Grant, Keys};
use self::revision::Revision;
use crate::catalog::MOST_BUILDS;
use crate::catalog::{Build, Catalog};
use crate::error::Result;
use crate::snapshots::{Snapshot, Snapshots};
use crate::store::{self, SECRETS, Store, TEMPLATES, UPLOADS, VOLUMES};
use crate::sync::lock;
use crate::vault::Vault;
use crate::volumes::Volumes;

pub struct Tenant {
    pub name: String,
    pub catalog: Catalog,
    pub snapshots: Snapshots,
    pub vault: Vault,
    pub mcp: ravelin_mcp::Endpoint,
    /// A build takes one of these before it waits for the server's, so that tenants take turns.
    pub build_turns: Semaphore,
    /// Missing as `store` is.
    volumes: Option<Volumes>,
    store: Option<Arc<Store>>,
    /// Present in a cluster.
    revision: Option<Revision>,
}

/// The tenants that the server has met so far.
#[derive(Default)]
pub struct Tenants(Mutex<BTreeMap<String, Arc<Tenant>>>);

impl Tenants {
    /// The first call for a name reads what is stored under it.
    pub fn open(&self, name: &str, store: Option<&Arc<Store>>) -> failure::Result<Arc<Tenant>> {
        let mut all = lock(&self.0);
        if let Some(known) = all.get(name) {
            return Ok(known.clone());
        }
        let new = Arc::new(block_in_place(|| Tenant::open(name, store))?);
        all.insert(name.into(), new.clone());
        Ok(new)
    }

    pub fn all(&self) -> Vec<Arc<Tenant>> {
        lock(&self.0).values().cloned().collect()
    }
}

impl Tenant {
    fn open(name: &str, store: Option<&Arc<Store>>) -> failure::Result<Self> {
        let place = |folder| store.map(|it| it.place(name, folder));
        let revision = store.map(|it| it.revision_file(name)).transpose()?.flatten();
        let tenant = Self {
            name: name.into(),
            catalog: Catalog::new(place(TEMPLATES)),
            snapshots: Snapshots::default(),
            vault: Vault::new(place(SECRETS).filter(|_| store.is_some_and(|it| it.is_lasting()))),
            mcp: Default::default(),
            build_turns: Semaphore::new(MOST_BUILDS),
            volumes: place(VOLUMES).map(Volumes::new),
            store: store.cloned(),
            revision: revision.map(Revision::new),
        };
        // A replica reads them with its first turn.
        if tenant.revision.is_none() {
            tenant.reload()?;
            tenant.clean_up_now(|_| true)?;
        }
        Ok(tenant)
    }

    fn reload(&self) -> failure::Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        let images = store.kept_for(&self.name)?;
        self.vault.reload()?;
        self.volumes.iter().try_for_each(Volumes::reload)?;
        self.snapshots.reload(store, &images)?;
        self.catalog.reload(store, &images)
    }

    /// Deletes what a server has left half made, and fails the builds that are `abandoned`.
    pub fn clean_up(&self, abandoned: impl Fn(&Build) -> bool) -> Result<()> {
        self.change(|| Ok(self.clean_up_now(abandoned)?))
    }

    fn clean_up_now(&self, abandoned: impl Fn(&Build) -> bool) -> failure::Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        self.volumes.iter().for_each(Volumes::clean_up);
        self.catalog.clean_up(store, &store.kept_for(&self.name)?, abandoned)
    }

    /// Takes up the changes that other replicas have made.
    pub fn refresh(&self) -> Result<()> {
        match self.revision.as_ref().is_none_or(Revision::is_current) {
            true => Ok(()),
            false => self.hold(|| Ok(())),
        }
    }

    /// Runs `work`, which may wait for the disk, while no other replica changes the tenant's things.
    pub fn hold<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        block_in_place(|| {
            let _turn =
                self.revision.as_ref().map(|it| it.take_turn(|| self.reload())).transpose()?;
            work()
        })
    }

    /// As [`Self::hold`]. Every change to the catalog, the snapshots, the vault and the volumes is made
    /// in here, so that other replicas learn of it.
    pub fn change<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        block_in_place(|| {
            let Some(revision) = &self.revision else { return work() };
            let turn = revision.take_turn(|| self.reload())?;
            revision.announce_change(&turn)?;
            work()
        })
    }

    pub fn change_builds<T>(&self, edit: impl FnOnce(&mut Vec<Build>) -> Result<T>) -> Result<T> {
        self.change(|| self.catalog.change(edit))
    }

    pub fn add_snapshot(&self, snapshot: Snapshot) -> Result<()> {
        self.change(|| {
            self.snapshots.add(snapshot.into());
            Ok(())
        })
    }

    pub fn volumes(&self) -> Result<&Volumes> {
        self.volumes.as_ref().ok_or_else(store::missing)
    }

    /// The folder of the archives that it has uploaded for builds.
    pub fn uploads(&self) -> Result<PathBuf> {
        Ok(self.store.as_ref().ok_or_else(store::missing)?.place(&self.name, UPLOADS))
    }
}
