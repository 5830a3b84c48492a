//! Chooses the platform, in two steps: `/dev/kvm` must be opened before the Sentry is confined, and
//! stubs must be started after.

use std::sync::Arc;

use ravelin_kvm::{Flavour, Host};
use ravelin_platform::{Kind, Meter, Platform, StartError};

pub struct Choice {
    /// `None` takes the best that works.
    named: Option<Kind>,
    kvm: Option<Host>,
}

impl Choice {
    pub fn make(named: Option<Kind>) -> Result<Self, StartError> {
        let kvm = match named {
            Some(Kind::Kvm) => Some(Host::probe()?),
            // Asking the processor first spares most hosts the probe.
            None if ravelin_kvm::host::has_virtualization() => Host::probe()
                .inspect_err(|error| tracing::info!("{error}"))
                .ok()
                .filter(|host| host.flavour == Flavour::Standard),
            _ => None,
        };
        Ok(Self { named, kvm })
    }

    pub fn start(self, meter: Arc<dyn Meter>) -> Result<Arc<dyn Platform>, StartError> {
        if let Some(host) = self.kvm {
            tracing::info!(flavour = %host.flavour, "found KVM");
            match host.start(meter.clone()) {
                Err(error) if self.named.is_none() => tracing::info!("{error}"),
                started => return started,
            }
        }
        ravelin_platform::start(self.named, meter)
    }
}
