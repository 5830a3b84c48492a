//! UTS namespaces: uts_namespaces(7).

use std::sync::Arc;

use super::Header;
use crate::snapshot::Persist;
use crate::sync::Mutex;

#[derive(Persist)]
pub struct UtsNamespace {
    pub header: Header,
    hostname: Mutex<Vec<u8>>,
    domain_name: Mutex<Vec<u8>>,
}

impl UtsNamespace {
    pub const LONGEST_NAME: usize = 64;

    fn new(header: Header, hostname: Vec<u8>, domain_name: Vec<u8>) -> Arc<Self> {
        let [hostname, domain_name] = [hostname, domain_name].map(Mutex::new);
        Arc::new(Self { header, hostname, domain_name })
    }

    pub(super) fn first(header: Header, hostname: Vec<u8>) -> Arc<Self> {
        Self::new(header, hostname, b"(none)".to_vec())
    }

    pub(crate) fn copy(&self, header: Header) -> Arc<Self> {
        Self::new(header, self.hostname(), self.domain_name())
    }

    pub fn hostname(&self) -> Vec<u8> {
        self.hostname.lock().clone()
    }

    pub fn set_hostname(&self, name: Vec<u8>) {
        *self.hostname.lock() = name;
    }

    pub fn domain_name(&self) -> Vec<u8> {
        self.domain_name.lock().clone()
    }

    pub fn set_domain_name(&self, name: Vec<u8>) {
        *self.domain_name.lock() = name;
    }
}
