//! Saves a sandbox: to pause it, to park it, or as a copy. Until the image is safely on disk the kernel is
//! only frozen, so after a failure the sandbox runs on.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use ravelin_changes::copy::{Original, settle};
use ravelin_control::Usage;
use ravelin_sandbox::{Frozen, Sandbox as Inner};
use ravelin_spec::failure::{self, Attempt, Failure};
use ravelin_spec::{Spec, warn};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Lifecycle;
use super::kernel::{DISK_TIMEOUT, Kernel};
use super::resume::hidden;
use crate::error::{Error, Kind, Result};
use crate::sandbox::{End, Phase, Process, Purpose, Sandbox, TIMEOUT};
use crate::store::{Bound, NewImage, Record, Role, SandboxRecord, Saved, Store};

/// How long a pause waits for the calls that are under way.
const CLOSING_TIME: Duration = Duration::from_millis(100);

impl Lifecycle {
    /// Says whether the sandbox was running.
    pub(super) async fn pause(&mut self, has_memory: bool) -> Result<bool> {
        if self.sandbox.state().is_paused() {
            return Ok(false);
        }
        let paused = match self.server.store {
            Some(_) => self.put_on_disk(has_memory, Bound::Quota).await,
            None => self.pause_in_memory(has_memory).await,
        };
        paused.iter().for_each(|()| self.sandbox.log.info("the sandbox has been paused"));
        paused.map(|()| true).map_err(|error| self.refusal("pause", error))
    }

    /// No client could be told of a failure, so a sandbox that cannot be saved is paused in memory.
    pub(super) async fn pause_at_timeout(&mut self) {
        let Err(error) = self.pause(self.sandbox.config.pauses_with_memory).await else { return };
        match self.pause_in_memory(true).await {
            Ok(()) => warn(&format!(
                "sandbox {} is paused only in memory: {}",
                self.sandbox.id, error.message
            )),
            Err(error) => self.sandbox.end(End::Failed(error.message)),
        }
    }

    async fn pause_in_memory(&mut self, has_memory: bool) -> Result<()> {
        let pause = move |kernel: &Inner| {
            (!has_memory).then(|| kernel.kill_processes()).transpose()?;
            kernel.pause()
        };
        self.kernel()?.work(&self.sandbox, TIMEOUT, pause).await?;
        self.has_memory = has_memory;
        self.sandbox.change(|state| state.pause(Utc::now()));
        Ok(())
    }

    /// The calls that kept a paused sandbox in memory may have changed it, so it is saved again.
    pub(super) async fn leave_memory(&mut self) {
        self.awaits_idle = false;
        if let Err(error) = self.put_on_disk(self.has_memory, Bound::Quota).await {
            warn(&format!("sandbox {} stays in memory: {}", self.sandbox.id, error.message));
        }
    }

    pub(super) async fn park(&mut self) -> Result<()> {
        if self.kernel.is_some() {
            match self.put_on_disk(self.has_memory, Bound::None).await {
                // The image of its pause is nearly as good.
                Err(_) if self.saved.is_some() => {}
                saved => saved?,
            }
        }
        self.sandbox.end(End::Parked);
        Ok(())
    }

    /// Saves the sandbox, pauses it, and ends its kernel. If open calls need the kernel, it stays. With
    /// no `bound` the server is ending, and a sandbox that runs is to go on in the next one.
    async fn put_on_disk(&mut self, has_memory: bool, bound: Bound) -> Result<()> {
        let (sandbox, store) = (self.sandbox.clone(), self.server.require_store()?.clone());
        let (_turn, _shut) = (store.turn().await, sandbox.calls.gate.shut());
        let is_idle = timeout(CLOSING_TIME, sandbox.calls.gate.until_idle()).await.is_ok();
        let stays = !is_idle && has_memory && bound != Bound::None;
        let paused_at = match sandbox.state().phase {
            Phase::Paused(since) => Some(since),
            _ => (bound != Bound::None).then(Utc::now),
        };
        self.save(has_memory, bound, paused_at, stays).await?;
        match paused_at {
            Some(since) => sandbox.change(|state| state.pause(since)),
            None => sandbox.end(End::Parked),
        }
        if !stays {
            self.end_saved_kernel().await;
        }
        Ok(())
    }

    /// Leaves the sandbox in its phase, with an image and no kernel. The caller has shut the gate.
    pub(super) async fn save_and_end_kernel(&mut self, bound: Bound) -> Result<()> {
        let store = self.server.require_store()?.clone();
        let _turn = store.turn().await;
        let paused_at = match self.sandbox.state().phase {
            Phase::Paused(since) => Some(since),
            _ => None,
        };
        self.save(self.has_memory, bound, paused_at, false).await?;
        self.end_saved_kernel().await;
        Ok(())
    }

    async fn end_saved_kernel(&mut self) {
        if let Err(error) = self.end_kernel().await {
            warn(&format!("sandbox {}: {}", self.sandbox.id, error.message));
        }
    }

    /// Replaces the sandbox's image. Unless the kernel `stays`, its guest never runs again.
    async fn save(
        &mut self,
        has_memory: bool,
        bound: Bound,
        paused_at: Option<DateTime<Utc>>,
        stays: bool,
    ) -> Result<()> {
        let (sandbox, store) = (self.sandbox.clone(), self.server.require_store()?);
        let record = self.record(has_memory, Role::Sandbox(self.own_record(paused_at)));
        let (held, store, changes) = (Held::new(&sandbox), store.clone(), self.changes());
        let payer = self.server.payer(&sandbox);
        let save = move |kernel: &Inner| {
            // The saver may still be passing on an `apply`, which it cannot do to a frozen kernel.
            changes.as_deref().map(settle).transpose()?;
            let image = store.begin(estimate(kernel.usage()?, has_memory), bound, payer)?;
            (!has_memory).then(|| kernel.kill_processes()).transpose()?;
            let save = || {
                let (image, record, frozen) = held.save(kernel, image, record)?;
                let saved = image.finish(record, kernel)?;
                // An image that counts towards no quota is not for the next server.
                (bound != Bound::Reserve).then(|| saved.image.keep(&saved.record)).transpose()?;
                Ok::<_, Failure>((saved, frozen))
            };
            let (saved, frozen) = save().map_err(|failure| match has_memory {
                true => failure,
                false => Failure {
                    message: format!("{}; its processes have ended", failure.message),
                    ..failure
                },
            })?;
            if stays {
                // If this fails the kernel has ended, and the sandbox with it.
                let _ = kernel.pause();
            } else {
                held.processes.iter().filter(|_| has_memory).for_each(|it| it.park());
                frozen.end();
            }
            Ok(saved)
        };
        let saved = self.kernel()?.work(&sandbox, DISK_TIMEOUT, save).await?;
        self.discard_image().await;
        (self.saved, self.has_memory, self.awaits_idle) = (Some(saved), has_memory, stays);
        Ok(())
    }

    fn record(&self, has_memory: bool, role: Role) -> Record {
        let mut record = self.sandbox.record(has_memory, role);
        record.hidden = self.spec.as_ref().ok().map(hidden);
        record
    }

    fn own_record(&self, paused_at: Option<DateTime<Utc>>) -> SandboxRecord {
        let (sandbox, state) = (&self.sandbox, self.sandbox.state());
        SandboxRecord {
            created_at: sandbox.created_at,
            end_at: state.end_at,
            paused_at,
            retention: state.retention,
            token: sandbox.token.reveal().into(),
            traffic_token: sandbox.traffic_token.reveal().into(),
            keeps_changes: self.served.is_some(),
        }
    }

    pub(super) async fn set_retention(&mut self, retention: Option<Duration>) -> Result<()> {
        let now = Utc::now();
        if let Some(Saved { image, record }) = &self.saved {
            let (image, mut record) = (image.clone(), record.clone());
            if let Role::Sandbox(own) = &mut record.role {
                (own.retention, own.paused_at) = (retention, Some(now));
            }
            spawn_blocking(move || image.write(&record)).await??;
        }
        self.sandbox.change(|state| {
            state.retention = retention;
            state.is_paused().then(|| state.pause(now));
        });
        Ok(())
    }

    pub(super) async fn copy(&mut self, purpose: Purpose) -> Result<Saved> {
        let (sandbox, store) = (&self.sandbox, self.server.require_store()?.clone());
        if sandbox.state().is_paused() {
            return Kind::Conflict
                .fail(format!("sandbox {} is paused; connect to it first", sandbox.id));
        }
        let _turn = store.turn().await;
        let is_final =
            matches!(purpose, Purpose::Snapshot { has_memory: true } | Purpose::Checkpoint);
        let changes = self.changes().filter(|_| !matches!(purpose, Purpose::Snapshot { .. }));
        let role = Role::Copy { has_changes: changes.is_some() };
        let (record, held) = (self.record(true, role), Held::new(sandbox));
        let payer = self.server.payer(sandbox);
        let (bound, for_save) =
            (if is_final { Bound::Quota } else { Bound::Reserve }, store.clone());
        let save = move |kernel: &Inner| {
            changes.as_deref().map(settle).transpose()?;
            let image = for_save.begin(estimate(kernel.usage()?, true), bound, payer)?;
            let (image, record, frozen) = held.save(kernel, image, record)?;
            let files = changes.as_deref().map(Original::of_running).transpose()?;
            drop((frozen, held));
            files.map(|it| it.link_to(&image.draft.changes())).transpose()?;
            image.finish(record, kernel)
        };
        let saved = match self.kernel()?.work(sandbox, DISK_TIMEOUT, save).await {
            Ok(whole) if purpose == (Purpose::Snapshot { has_memory: false }) => {
                let files = self.files_of(&whole, store.clone()).await;
                whole.image.discard().await;
                files
            }
            saved => saved,
        };
        saved.map_err(|error| self.refusal("copy", error))
    }

    /// Restores `whole` in a kernel of its own, in which no process gets to run, and saves what is left.
    async fn files_of(&self, whole: &Saved, store: Arc<Store>) -> Result<Saved> {
        let spec = Spec { changes: None, ..self.spec.clone()? };
        let record = self.record(false, Role::Copy { has_changes: false });
        let payer = self.server.payer(&self.sandbox);
        let save = move |kernel: &Inner| {
            let mut image = store.begin(estimate(kernel.usage()?, false), Bound::Quota, payer)?;
            kernel.save(&mut image.draft)?;
            image.finish(record, kernel)
        };
        let kernel =
            Kernel::launch(spec, Default::default(), Some(whole.image.clone()), false).await?;
        let saved = kernel.work(&self.sandbox, DISK_TIMEOUT, save).await;
        let _ = kernel.kill().await;
        saved
    }

    fn refusal(&self, action: &str, error: Error) -> Error {
        let kind = match error.kind {
            Kind::NoSpace | Kind::Unreachable => error.kind,
            _ => Kind::Unavailable,
        };
        kind.because(format!("cannot {action} sandbox {}: {}", self.sandbox.id, error.message))
    }
}

/// About how large an image will be.
fn estimate(usage: Usage, has_memory: bool) -> u64 {
    let private = usage.memory_used.saturating_sub(usage.memory_in_files);
    usage.disk_used.saturating_add(if has_memory { private } else { 0 })
}

/// A sandbox's processes, which get no input until this is dropped.
struct Held {
    processes: Vec<Arc<Process>>,
    run_time: Duration,
}

impl Held {
    fn new(sandbox: &Sandbox) -> Self {
        let processes = sandbox.processes();
        processes.iter().for_each(|it| it.input.set_held(true));
        Self { processes, run_time: sandbox.state().run_time() }
    }

    /// Freezes `kernel`, saves it in `image`, and adds the processes to `record`.
    fn save(
        &self,
        kernel: &Inner,
        mut image: NewImage,
        mut record: Record,
    ) -> failure::Result<(NewImage, Record, Frozen)> {
        let frozen = kernel.save(&mut image.draft)?;
        for process in self.processes.iter().filter(|_| record.has_memory) {
            record.processes.extend(process.record(self.run_time).to("save a command's input")?);
        }
        Ok((image, record, frozen))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.processes.iter().for_each(|it| it.input.set_held(false));
    }
}
