//! Walks several components of a path in one request, where the caches hold for only one syscall.

use std::sync::Arc;

use ravelin_abi::{Errno, Result};
use ravelin_gofer::{Entry, Walk};

use super::Node;
use crate::fs::host::Host;
use crate::fs::host::directory::Found;
use crate::vfs::{Inode, Name};

impl Node {
    /// Caches what each of `names` stands for in the one before it, and adds the directories whose
    /// caches those are to `kept`. Whatever goes wrong here, the lookups find out for themselves.
    pub(super) fn walk_ahead(
        &self,
        host: &Host,
        names: &[&[u8]],
        kept: &mut Vec<Arc<Inode>>,
    ) -> Result<()> {
        let first = self.directory()?;
        if !names.first().is_some_and(|name| first.must_ask_each_time(host, name)) {
            return Ok(());
        }
        let epoch = host.epoch();
        let Walk { entries, error } = host.gofer().walk(first.handle(), names)?;
        let (mut entries, mut parent) = (entries.into_iter(), None::<Arc<Inode>>);
        for &name in names {
            let node = parent.as_deref().map_or(Ok(self), Self::of)?;
            let Some(Entry { stat, handle, target }) = entries.next() else {
                if error == Some(Errno::ENOENT) {
                    node.directory()?.learn_name(host, epoch, name, None);
                }
                break;
            };
            let file = Found { stat, target: target.map(Name::from) };
            node.directory()?.learn_name(host, epoch, name, Some(file.clone()));
            if stat.is_directory() {
                let child = node.child(host, name, file, handle)?;
                Self::of(&child)?.directory()?.learn_own(host, epoch, stat);
                kept.push(parent.insert(child).clone());
            }
        }
        Ok(())
    }
}
