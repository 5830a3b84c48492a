//! Changes a sandbox's network rules.
//!
//! A network gofer has one policy for its whole life, and cannot take back the host sockets that it has
//! handed out. So the sandbox is saved, and goes on with a new gofer and none of those sockets.

use std::time::Duration;

use chrono::Utc;
use ravelin_spec::{NetworkOptions, Spec};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Lifecycle;
use crate::config::NetworkRules;
use crate::error::{Error, Kind, Result};
use crate::store::{Bound, Saved};
use crate::sync::lock;

/// How long the change waits for the calls that are under way, which would break off.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// All that decides what a sandbox can reach, in a form that can be compared.
fn network_of(spec: &Spec) -> impl PartialEq + '_ {
    let narrowing = spec.service.as_ref().map(|it| &it.narrowing);
    let hook = spec.oversight.hook.as_ref().map(|it| &it.text);
    let NetworkOptions { net, allow_net, secret, proxy, publish: _ } = &spec.network;
    (net, allow_net, secret, proxy, hook, narrowing)
}

impl Lifecycle {
    pub(super) async fn set_network(&mut self, rules: Option<NetworkRules>) -> Result<()> {
        let rules = rules.unwrap_or_else(|| self.sandbox.current_config().into_network());
        let (sandbox, mut spec) = (self.sandbox.clone(), self.spec.clone()?);
        spec.service.iter_mut().for_each(|it| it.narrowing = rules.narrowing.clone());
        // The operator may have taken something away since the sandbox started.
        if let Some(template) = self.server.templates.known(sandbox.config.policy()) {
            let today = template.spec(&sandbox.config);
            (spec.network, spec.oversight.hook) = (today.network, today.oversight.hook);
        }
        let is_new = self.spec.as_ref().is_ok_and(|old| network_of(old) != network_of(&spec))
            || self.injections_for(&rules.headers)? != self.injections;
        let refuse = |error: Error| {
            let kind = if error.kind == Kind::NoSpace { error.kind } else { Kind::Unavailable };
            kind.because(format!(
                "cannot change the network of sandbox {}: {}",
                sandbox.id, error.message
            ))
        };
        let _shut = sandbox.calls.gate.shut();
        if self.kernel.is_some() && is_new {
            let _ = timeout(CLOSING_TIME, sandbox.calls.gate.until_idle()).await;
            let bound = if sandbox.state().is_paused() { Bound::Quota } else { Bound::Reserve };
            self.save_and_end_kernel(bound).await.map_err(refuse)?;
        }
        self.adopt(rules, spec).await?;
        if self.kernel.is_none() && !sandbox.state().is_paused() {
            let Err(error) = self.go_on(true).await else { return Ok(()) };
            sandbox.change(|state| state.pause(Utc::now()));
            // This puts the image's record on disk.
            let _ = self.set_retention(sandbox.state().retention).await;
            return Err(Kind::Internal.because(format!(
                "sandbox {} has its new rules, but is paused: {}",
                sandbox.id, error.message
            )));
        }
        Ok(())
    }

    /// A paused sandbox must have the rules under the next server too.
    async fn adopt(&mut self, rules: NetworkRules, spec: Spec) -> Result<()> {
        if let Some(Saved { image, record }) = &mut self.saved {
            let (image, mut new, is_kept) =
                (image.clone(), record.clone(), self.sandbox.state().is_paused());
            new.config.set_network(rules.clone());
            let write = move || is_kept.then(|| image.write(&new)).transpose().map(|_| new);
            *record = spawn_blocking(write).await??;
        }
        (*lock(&self.sandbox.new_rules), self.spec) = (Some(rules), Ok(spec));
        self.sandbox.log.info("the network rules have changed");
        Ok(())
    }
}
