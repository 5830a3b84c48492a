//! Where a pod's containers meet in the files of their volumes.
//!
//! Each container reaches a volume through its own gofer, and so has inodes of its own for it. The
//! host keeps their data and locks in step. But a socket, the pipe of a FIFO and a futex exist only in
//! the Sentry, which therefore finds them by the host's identity of the file.

use std::any::Any;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use ravelin_abi::fs::DeviceId;

use crate::CurrentTask;
use crate::fs::HostNode;
use crate::sync::Mutex;
use crate::vfs::{FileId, Inode};

/// The host's device and inode numbers, and the time of birth. The host gives the number of an
/// unlinked FIFO to the next file, since nobody has the FIFO open there.
type Key = ((u64, u64), Option<(i64, u32)>);

/// Keeps nothing alive. Dead entries are swept before the table grows.
#[derive(Default)]
pub(super) struct SharedFiles(Mutex<HashMap<Key, Weak<dyn Any + Send + Sync>>>);

/// A host file in a pod, and whatever socket or pipe is behind it.
pub(crate) struct SharedFile<'a> {
    table: &'a SharedFiles,
    key: Key,
}

impl<'a> SharedFile<'a> {
    /// `None` outside a pod, and for a file that is not the host's.
    pub fn of(task: &'a CurrentTask, inode: &Inode) -> Option<Self> {
        let table = &task.kernel().pod.get()?.files;
        let node = inode.downcast::<HostNode>()?;
        Some(Self { table, key: (node.identity(), node.birth_time()) })
    }

    /// The same for every container, and unlike the id of any file in the Sentry's own numbering.
    pub fn id(&self) -> FileId {
        let (device, number) = self.key.0;
        FileId { device: DeviceId::new(!(device >> 32) as u32, device as u32), number }
    }

    pub fn get<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        let found = self.table.0.lock().get(&self.key)?.upgrade()?;
        found.downcast().ok()
    }

    /// What is behind the file, after putting `new` there if nothing is.
    pub fn get_or<T: Any + Send + Sync>(&self, new: Arc<T>) -> Option<Arc<T>> {
        let mut all = self.table.0.lock();
        if all.len() == all.capacity() {
            all.retain(|_, it| it.strong_count() > 0);
        }
        let found = all.get(&self.key).and_then(Weak::upgrade);
        if found.is_none() {
            all.insert(self.key, Arc::<T>::downgrade(&new));
        }
        drop(all);
        found.map_or(Some(new), |it| it.downcast().ok())
    }

    /// For a file that has just been made: whatever is known of it belongs to an earlier file.
    pub fn forget(&self) {
        self.table.0.lock().remove(&self.key);
    }
}
