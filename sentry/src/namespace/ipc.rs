//! IPC namespaces: ipc_namespaces(7).

use std::sync::Arc;

use super::Header;

pub struct IpcNamespace {
    pub header: Header,
}

impl IpcNamespace {
    pub(crate) fn new(header: Header) -> Arc<Self> {
        Arc::new(Self { header })
    }
}
