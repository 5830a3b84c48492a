//! Which replicas there are. One runs for exactly as long as its file is locked, so no clock and no
//! heartbeat decides that. Each start has a new id, so a replica that has ended never comes back.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use ravelin_spec::failure::{Attempt, Failure, Result};
use serde::{Deserialize, Serialize};

use crate::secret::random_hex;
use crate::store::{lock_file, make_private, names_in, parse_versioned, replace_file};

const VERSION: u32 = 1;
const FILE: &str = "replica.json";

pub struct Replicas {
    folder: PathBuf,
    /// The id of this replica.
    pub own: String,
    _lock: File,
}

/// Another replica.
#[derive(Clone)]
pub struct Peer {
    pub id: String,
    pub address: SocketAddr,
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    address: SocketAddr,
}

impl Replicas {
    /// The caller holds the cluster's lock, so that nobody takes the new replica for one that has ended.
    pub fn join(cluster: &Path, address: SocketAddr) -> Result<Self> {
        let (folder, own) = (cluster.join("replicas"), random_hex(8));
        make_private(&folder.join(&own))?;
        let (path, record) = (folder.join(&own).join(FILE), Record { version: VERSION, address });
        replace_file(&path, &serde_json::to_vec(&record).map_err(Failure::new)?)?;
        let replicas = Self { folder, own, _lock: lock_file(&path)? };
        match replicas.find(&replicas.own)? {
            Some(_) => Ok(replicas),
            None => Err(Failure::new(format_args!(
                "cannot use --cluster: the file system of {} ignores locks; mount it with locking",
                cluster.display()
            ))),
        }
    }

    pub fn own_folder(&self) -> PathBuf {
        self.folder.join(&self.own)
    }

    /// Returns `None` if the replica has ended.
    pub fn find(&self, id: &str) -> Result<Option<Peer>> {
        let path = self.folder.join(id).join(FILE);
        let read = || {
            let (mut file, mut text) = (File::open(&path)?, Vec::new());
            match file.try_lock_shared() {
                Ok(()) => Ok(None),
                Err(TryLockError::WouldBlock) => {
                    file.read_to_end(&mut text)?;
                    parse_versioned::<Record>(&text, VERSION).map(Some).map_err(io::Error::other)
                }
                Err(TryLockError::Error(error)) => Err(error),
            }
        };
        let record = match read() {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            read => read.to(format_args!("use {}", path.display()))?,
        };
        Ok(record.map(|it| Peer { id: id.into(), address: it.address }))
    }

    /// The others that run, in a random order.
    pub fn others(&self) -> Result<Vec<Peer>> {
        let mut ids = names_in(&self.folder)?;
        fastrand::shuffle(&mut ids);
        ids.iter()
            .filter(|it| **it != self.own)
            .filter_map(|it| self.find(it).transpose())
            .collect()
    }

    /// The ids of those that have ended, and still have a folder. Without the cluster's lock, one that is
    /// just joining may be among them.
    pub fn ended(&self) -> Result<Vec<String>> {
        let mut ended = Vec::new();
        for id in names_in(&self.folder)? {
            ended.extend(self.find(&id)?.is_none().then_some(id));
        }
        Ok(ended)
    }

    /// Deletes the folder of a replica that has ended.
    pub fn forget(&self, id: &str) {
        // Another replica may be doing the same, and the next round tries again.
        let _ = fs::remove_dir_all(self.folder.join(id));
    }
}
