//! Gives a sandbox a kernel: a new one, or one that is restored from an image.

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::Utc;
use ravelin_spec::failure::Attempt;
use ravelin_spec::{Spec, warn};
use tokio::task::block_in_place;
use tokio::time::timeout;

use super::Lifecycle;
use super::kernel::{DISK_TIMEOUT, Kernel, SILENT};
use crate::config::HeaderRules;
use crate::error::{Kind, Result};
use crate::header_rules::Injections;
use crate::sandbox::{Attachment, TIMEOUT};
use crate::store::{Record, Role, Saved};
use crate::sync::lock;

impl Lifecycle {
    /// Says whether the sandbox was paused. If this fails, it still is, and its image is as it was.
    pub(super) async fn resume(&mut self, left: Duration, has_memory: bool) -> Result<bool> {
        let sandbox = self.sandbox.clone();
        if !sandbox.state().is_paused() {
            return Ok(false);
        }
        self.go_on(has_memory).await.map_err(|error| {
            // The SDK takes some statuses to mean that the sandbox is missing.
            let kind = if error.kind == Kind::Exhausted { error.kind } else { Kind::Internal };
            kind.because(format!("sandbox {} stays paused: {}", sandbox.id, error.message))
        })?;
        sandbox.change(|state| state.run_until(sandbox.deadline(left)));
        sandbox.log.info("the sandbox has been resumed");
        Ok(true)
    }

    /// Lets the guest of a paused sandbox run. Unless it `has_memory`, its processes are killed first.
    pub(super) async fn go_on(&mut self, has_memory: bool) -> Result<()> {
        let saved = self.saved.take();
        let was_kept = saved.as_ref().is_some_and(|it| it.image.is_kept());
        let outcome = match &self.kernel {
            Some((kernel, _)) => {
                let go_on = move |kernel: &ravelin_sandbox::Sandbox| {
                    (!has_memory).then(|| kernel.kill_processes()).transpose()?;
                    kernel.resume()
                };
                match saved.iter().try_for_each(withdraw_own) {
                    Ok(()) => kernel.work(&self.sandbox, TIMEOUT, go_on).await,
                    Err(error) => Err(error),
                }
            }
            None => self.launch(saved.as_ref(), has_memory).await,
        };
        self.saved = saved;
        if outcome.is_ok() {
            (self.awaits_idle, self.has_memory) = (false, true);
            self.discard_image().await;
        } else if let Some(Saved { image, record }) = &self.saved
            && was_kept
            && !image.is_kept()
            && let Err(failure) = block_in_place(|| image.write(record))
        {
            warn(&format!("sandbox {}: {}", self.sandbox.id, failure.message));
        }
        outcome
    }

    /// Returns once the sandbox takes calls. The template alone says what it is given.
    pub(super) async fn launch(&mut self, saved: Option<&Saved>, has_memory: bool) -> Result<()> {
        let permit = self.server.sandboxes.permit_for_kernel()?;
        let spec = self.spec.clone()?;
        saved.iter().try_for_each(|it| check_hiding(&it.record, &spec))?;
        self.injections = self.injections_for(&self.sandbox.current_config().header_rules)?;
        let image = saved.map(|it| it.image.clone());
        let kernel = Kernel::launch(spec, self.injections.clone(), image, has_memory).await?;
        let prepare = async {
            // The Sentry takes calls only once all is set up.
            let limit = if saved.is_some() { DISK_TIMEOUT } else { TIMEOUT };
            let usage = kernel.work(&self.sandbox, limit, |it| it.usage()).await?;
            if let Some(saved) = saved {
                self.revive(&kernel, saved, has_memory).await?;
            }
            Ok(usage)
        };
        match prepare.await {
            Ok(usage) => lock(&self.sandbox.history).add(Utc::now(), usage),
            Err(error) => {
                // A kernel that is still frozen could not hand over its last changes.
                let _ = kernel.work(&self.sandbox, TIMEOUT, |it| it.kill_processes()).await;
                let _ = kernel.kill().await;
                return Err(error);
            }
        }
        self.sandbox.calls.gate.lead_to(Some(kernel.link.clone()));
        self.kernel = Some((kernel, permit));
        Ok(())
    }

    /// With the values that the secrets have now.
    pub(super) fn injections_for(&self, rules: &HeaderRules) -> Result<Injections> {
        let tenant = &self.sandbox.tenant;
        (!rules.is_empty()).then(|| tenant.refresh()).transpose()?;
        Ok(Injections::of(rules, &tenant.vault))
    }

    /// Attaches the parked processes to a restored kernel, and lets it run.
    async fn revive(&self, kernel: &Kernel, saved: &Saved, has_memory: bool) -> Result<()> {
        let (sandbox, mut attached) = (&self.sandbox, Vec::new());
        let (parked, lost): (Vec<_>, Vec<_>) = (sandbox.processes().into_iter())
            .map(|process| {
                let record = saved.record.processes.iter().find(|it| it.job == process.job);
                (process, record.filter(|_| has_memory))
            })
            .partition(|(_, record)| record.is_some());
        for (process, record) in parked.into_iter().filter_map(|(it, record)| Some((it, record?))) {
            let attachment =
                timeout(TIMEOUT, Attachment::restore(sandbox, &kernel.link, record)).await;
            let attachment = attachment.map_err(|_| Kind::Internal.because(SILENT))??;
            attached.push((process, attachment, record.input.is_closed));
        }
        withdraw_own(saved)?;
        kernel.work(sandbox, TIMEOUT, |it| it.resume()).await?;
        // Until here a failure leaves each process parked, for the next try.
        for (process, attachment, is_input_closed) in attached {
            process.attach(attachment, is_input_closed);
        }
        lost.iter().for_each(|(process, _)| process.abandon(sandbox));
        Ok(())
    }
}

/// Comes before a sandbox runs on from its own image, so that no other server can run it from there too.
fn withdraw_own(saved: &Saved) -> Result<()> {
    let Role::Sandbox(_) = saved.record.role else { return Ok(()) };
    Ok(block_in_place(|| saved.image.withdraw()).to("take its image out of the store")?)
}

/// The patterns that `spec` hides.
pub(super) fn hidden(spec: &Spec) -> BTreeSet<String> {
    spec.mounts.hide.iter().map(|it| it.text.to_string_lossy().into()).collect()
}

/// The kernel would refuse too, but with advice that is for the command line.
fn check_hiding(record: &Record, spec: &Spec) -> Result<()> {
    let advice = match record.role {
        _ if record.hidden.as_ref().is_none_or(|it| *it == hidden(spec)) => return Ok(()),
        Role::Build { .. } => "build the template again",
        Role::Sandbox(_) => "have the server's operator change that back",
        Role::Snapshot { .. } | Role::Copy { .. } => "start again from a new sandbox",
    };
    Kind::Conflict.fail(format!("the `hide` of its policy has changed; {advice}"))
}
