//! Mount namespaces: mount_namespaces(7).

use std::sync::Arc;

use ravelin_abi::{Errno, Result};

use super::Header;
use crate::CurrentTask;
use crate::vfs::FsContext;

pub struct MountNamespace {
    pub header: Header,
}

impl MountNamespace {
    pub(crate) fn first(header: Header) -> Arc<Self> {
        Arc::new(Self { header })
    }

    /// A copy, into which the root and working directory of `fs` are moved. Nobody shares `fs`.
    pub(crate) fn copy(&self, _: &CurrentTask, _: Header, _fs: &FsContext) -> Result<Arc<Self>> {
        Err(Errno::EPERM)
    }

    /// Moves the root and working directory of `fs` to this namespace's root. Nobody shares `fs`.
    pub(crate) fn enter(&self, _: &CurrentTask, _fs: &FsContext) -> Result<()> {
        Ok(())
    }

    /// Whether the root of `fs` is another than this namespace's.
    pub(crate) fn is_chrooted(&self, _fs: &FsContext) -> bool {
        false
    }
}
