//! The task that runs one sandbox from its start to its end. It alone starts, saves and ends the
//! sandbox's kernel, so no two of those steps overlap.
//!
//! | The sandbox is | It has a kernel | It has an image |
//! | --- | --- | --- |
//! | Running | Yes | No |
//! | Paused | No | Yes |
//! | Paused, with calls that are still open | Yes | Yes |
//! | Paused, and could not be saved | Yes | No |

mod kernel;
mod network;
mod restart;
mod resume;
mod save;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use ravelin_lasting::Served;
use ravelin_spec::{Spec, warn};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use self::kernel::{Kernel, SILENT};
pub use self::restart::{close, close_all, recover, restored, take_up};
use crate::error::{Kind, Result};
use crate::header_rules::Injections;
use crate::sandbox::{End, Order, Orders, Process, Sandbox, State};
use crate::server::Server;
use crate::store::{Role, Saved};
use crate::sync::lock;

pub enum Start {
    Boot,
    /// It is a fork, or starts from a snapshot.
    Copy(Arc<Saved>),
    /// An earlier server has left it on disk.
    Recovered(Box<Saved>),
}

struct Lifecycle {
    server: Arc<Server>,
    sandbox: Arc<Sandbox>,
    /// A recovered sandbox may have lost its template. It then stays paused.
    spec: Result<Spec>,
    /// Present if its changes are kept for review.
    served: Option<Served>,
    kernel: Option<(Kernel, OwnedSemaphorePermit)>,
    /// What the kernel was launched with.
    injections: Injections,
    saved: Option<Saved>,
    /// Whether it is paused in memory only until its last call closes.
    awaits_idle: bool,
    /// False after a pause that kept only the files.
    has_memory: bool,
}

pub async fn run(server: Arc<Server>, sandbox: Arc<Sandbox>, mut orders: Orders, start: Start) {
    let name = sandbox.config.policy();
    let missing =
        || Kind::Internal.because(format!("the server no longer has its template '{name}'"));
    let spec = server
        .templates
        .known(name)
        .ok_or_else(missing)
        .and_then(|it| server.spec(&sandbox.tenant, &it, &sandbox.config));
    let mut life = Lifecycle {
        server,
        sandbox,
        spec,
        served: None,
        kernel: None,
        injections: Injections::default(),
        saved: None,
        awaits_idle: false,
        has_memory: true,
    };
    let end = match life.start(start).await {
        Ok(()) => life.live(&mut orders).await,
        Err(error) => End::Failed(error.message),
    };
    life.sandbox.end(end);
    drop(orders);
    life.finish().await;
}

impl Lifecycle {
    async fn start(&mut self, start: Start) -> Result<()> {
        let sandbox = self.sandbox.clone();
        match start {
            Start::Boot => {
                self.keep_changes(false).await?;
                self.launch(None, true).await?;
            }
            Start::Copy(saved) => {
                // The launcher fills the new changes folder from the image.
                if saved.has_changes() {
                    self.keep_changes(false).await?;
                }
                saved.record.processes.iter().for_each(|it| Process::adopt(&sandbox, it, false));
                self.launch(Some(&saved), true).await?;
            }
            Start::Recovered(saved) => {
                saved.record.processes.iter().for_each(|it| Process::adopt(&sandbox, it, true));
                if matches!(&saved.record.role, Role::Sandbox(it) if it.keeps_changes)
                    && let Err(error) = self.keep_changes(true).await
                {
                    self.spec = Err(error);
                }
                (self.has_memory, self.saved) = (saved.record.has_memory, Some(*saved));
                self.go_on_after_restart().await;
                return Ok(());
            }
        }
        sandbox.change(|state| state.run_until(sandbox.deadline(sandbox.config.timeout)));
        self.server
            .metrics
            .count_start((Utc::now() - sandbox.created_at).to_std().unwrap_or_default());
        sandbox.log.info(format_args!("the sandbox has started from {}", sandbox.config.template));
        tracing::info!(
            id = sandbox.id,
            template = sandbox.config.template,
            "a sandbox has started"
        );
        Ok(())
    }

    /// Has the sandbox keep its changes in the store, if its template shows a folder to apply them to.
    async fn keep_changes(&mut self, is_recovered: bool) -> Result<()> {
        let (id, mut spec) = (self.sandbox.id.clone(), self.spec.clone()?);
        let keep = spawn_blocking(move || {
            let served = Served::keep(&id, &mut spec)?;
            // The user may have removed them while no server ran.
            if is_recovered && spec.changes.take_if(|it| !Path::new(&it.text).exists()).is_some() {
                return served.map_or(Ok(()), Served::finish).map(|()| (None, spec));
            }
            Ok((served, spec))
        });
        let (served, spec) = keep.await??;
        (self.served, self.spec) = (served, Ok(spec));
        Ok(())
    }

    /// Returns when the sandbox should end.
    async fn live(&mut self, orders: &mut Orders) -> End {
        let mut changes = self.sandbox.state.subscribe();
        loop {
            let state = changes.borrow_and_update().clone();
            if let Some(end) = state.end() {
                return end.clone();
            }
            let kernel = self.kernel.as_ref().map(|it| &it.0);
            tokio::select! {
                biased;
                Some(kernel) = async { kernel?.ended().await; kernel } => {
                    return End::Failed(kernel.kill().await.err().map_or(SILENT.into(), |it| it.message));
                }
                _ = changes.changed() => {}
                may_pause = self.until_due(&state) => match may_pause {
                    true => self.pause_at_timeout().await,
                    false => return End::TimedOut,
                },
                Some(order) = orders.recv() => self.carry_out(order).await,
                () = self.sandbox.calls.gate.until_idle(), if self.awaits_idle => self.leave_memory().await,
            }
        }
    }

    /// Returns when the sandbox's time is up, and says whether it is then to be paused.
    fn until_due(&self, state: &State) -> impl Future<Output = bool> + use<> {
        let latest = self.sandbox.latest_end();
        let own = if state.is_paused() { state.expires_at() } else { Some(state.end_at) };
        let due = own.into_iter().chain(latest).min();
        let may_pause = self.sandbox.config.pauses_itself && !state.is_paused() && due != latest;
        async move {
            // The wall clock may be set back meanwhile.
            while let Ok(left) = due.map_or(Ok(Duration::MAX), |due| (due - Utc::now()).to_std()) {
                sleep(left).await;
            }
            may_pause
        }
    }

    async fn carry_out(&mut self, order: Order) {
        match order {
            Order::Pause { has_memory, reply } => _ = reply.send(self.pause(has_memory).await),
            Order::Resume { is_by_traffic: true, reply, .. } if !self.has_memory => {
                _ = reply.send(Ok(false))
            }
            Order::Resume { left, has_memory, reply, .. } => {
                _ = reply.send(self.resume(left, has_memory).await)
            }
            Order::SetRetention(retention, reply) => {
                _ = reply.send(self.set_retention(retention).await)
            }
            Order::SetNetwork(rules, reply) => _ = reply.send(self.set_network(rules).await),
            Order::Copy(purpose, reply) => _ = reply.send(self.copy(purpose).await),
            Order::Park(reply) => _ = reply.send(self.park().await),
        }
    }

    /// The folder in which its changes are kept for review, if they are.
    fn changes(&self) -> Option<PathBuf> {
        Some(self.spec.as_ref().ok()?.changes.as_ref()?.text.clone().into())
    }

    fn kernel(&self) -> Result<&Kernel> {
        let kernel = self.kernel.as_ref().map(|it| &it.0);
        kernel.ok_or_else(|| Kind::Internal.because("the sandbox is not in memory"))
    }

    /// Returns when all of the sandbox's processes on the host have gone.
    async fn end_kernel(&mut self) -> Result<()> {
        self.sandbox.calls.gate.lead_to(None);
        // Each watcher has a call, and refers to the sandbox.
        lock(&self.sandbox.watchers).clear();
        self.awaits_idle = false;
        let Some((kernel, _permit)) = self.kernel.take() else { return Ok(()) };
        kernel.kill().await
    }

    async fn discard_image(&mut self) {
        if let Some(saved) = self.saved.take() {
            saved.image.discard().await;
        }
    }

    async fn finish(mut self) {
        let (sandbox, id) = (self.sandbox.clone(), self.sandbox.id.clone());
        let end = sandbox.state().end().cloned().unwrap_or(End::Killed);
        let _ = self.end_kernel().await;
        if end != End::Parked {
            self.discard_image().await;
            // What a template's own commands have changed is in each of its sandboxes.
            let finish = if sandbox.is_internal { Served::discard } else { Served::finish };
            if let Some(served) = self.served.take()
                && let Ok(Err(failure)) = spawn_blocking(move || finish(served)).await
            {
                warn(&format!("sandbox {id}: {}", failure.message));
            }
        }
        match &end {
            End::Failed(why) => warn(&format!("sandbox {id} has failed: {why}")),
            end => tracing::info!(id, "a sandbox has ended: {}", end.explanation()),
        }
        self.server.metrics.count_end(&end);
        // The replica that takes the sandbox up needs the lock on its changes.
        drop(self.served.take());
        self.server.withdraw(&sandbox, end);
    }
}
