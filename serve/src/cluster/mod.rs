//! Lets several servers, the *replicas*, act as one. They agree on nothing but the files in a store that
//! they share, and on the locks of those files.
//!
//! | In the folder `cluster` | What it is |
//! | --- | --- |
//! | `replicas/ID/` | A replica's address, which is locked while it runs, and its unfinished files |
//! | `sandboxes/ID` | A sandbox's [claim](claims), which names the replica that has it |
//! | `lost/ID` | The claim of a sandbox that has ended with its replica |
//! | `workspaces/HASH` | The replica that has the sessions and sandboxes of an MCP workspace |
//! | `tenants/NAME` | The lock on a tenant's templates, snapshots, secrets and volumes |
//! | `identity.json` | The certificate and the key by which replicas know each other |
//! | `lock` | Is held while a replica joins, or something changes hands. A tenant's lock comes after it |
//!
//! A claim only says where requests go. What keeps a sandbox from running twice is that a replica must
//! [withdraw](crate::store::Image::withdraw) its image before it lets it run.

mod calls;
mod claims;
mod identity;
mod links;
mod replicas;
mod workspaces;

use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use ravelin_spec::failure::Result;
use tokio_rustls::TlsAcceptor;

pub use self::calls::Call;
pub use self::claims::Claim;
use self::claims::Claims;
pub use self::links::Link;
use self::links::Links;
pub use self::replicas::Peer;
use self::replicas::Replicas;
use crate::store::{lock_file, make_private};

const LOCK: &str = "lock";

pub struct Cluster {
    folder: PathBuf,
    pub replicas: Replicas,
    /// Accepts only other replicas.
    pub acceptor: TlsAcceptor,
    pub claims: Claims,
    pub links: Links,
    pub is_draining: AtomicBool,
}

impl Cluster {
    /// `address` is where this replica listens for the others.
    pub fn join(folder: PathBuf, address: SocketAddr) -> Result<Self> {
        make_private(&folder)?;
        let _lock = lock_file(&folder.join(LOCK))?;
        make_private(&folder.join(workspaces::FOLDER))?;
        let (acceptor, connector) = identity::open(&folder)?;
        Ok(Self {
            claims: Claims::open(&folder)?,
            replicas: Replicas::join(&folder, address)?,
            acceptor,
            links: Links::new(connector),
            is_draining: false.into(),
            folder,
        })
    }

    /// Whether this replica is about to end.
    pub fn is_draining(&self) -> bool {
        self.is_draining.load(SeqCst)
    }

    /// Waits for the lock, which is held until the result is dropped.
    pub fn lock(&self) -> Result<File> {
        lock_file(&self.folder.join(LOCK))
    }
}
