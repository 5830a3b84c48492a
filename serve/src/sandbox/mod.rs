//! What the server knows of one sandbox.

mod call;
mod config;
mod event;
mod process;
mod registry;
mod usage;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use chrono::{DateTime, Utc};
use ravelin_control::Request;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use self::call::Calls;
pub use self::call::{Call, Permit, malformed};
pub use self::config::Config;
pub use self::event::{Event, Events, envelope, events};
pub use self::process::{Process, ProcessRequest};
pub use self::registry::Registry;
use self::usage::History;
pub use self::usage::Sample;
use crate::error::{Error, Kind, Result};
use crate::secret::Secret;

/// How long a Sentry has to start, or to stop its guests. A stub has a minute for that.
pub const TIMEOUT: Duration = Duration::from_secs(90);

pub struct Sandbox {
    pub id: String,
    pub config: Config,
    pub created_at: DateTime<Utc>,
    /// Gives access to the sandbox's commands, files and ports.
    pub token: Secret,
    /// Gives access to the ports alone.
    pub traffic_token: Secret,
    pub calls: Calls,
    pub state: watch::Sender<State>,
    /// Held across a pause or a resumption.
    turn: tokio::sync::Mutex<()>,
    /// The bytes that the server holds for this sandbox's large calls.
    pub held: Arc<AtomicU64>,
    pub history: Mutex<History>,
    pub processes: Mutex<BTreeMap<u32, Arc<Process>>>,
    pub watchers: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<Call>>>>,
}

#[derive(Clone)]
pub struct State {
    pub phase: Phase,
    /// When the sandbox is killed or paused, if it is running by then.
    pub end_at: DateTime<Utc>,
    /// How long the sandbox is kept once it is paused.
    pub retention: Option<Duration>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Phase {
    Starting,
    Running,
    /// Holds the time from which the retention counts.
    Paused(DateTime<Utc>),
    Ending(End),
    /// Nothing is left of the sandbox on the host.
    Gone(End),
}

#[derive(Clone, PartialEq, Eq)]
pub enum End {
    Killed,
    TimedOut,
    Failed(String),
}

impl State {
    pub fn end(&self) -> Option<&End> {
        match &self.phase {
            Phase::Ending(end) | Phase::Gone(end) => Some(end),
            _ => None,
        }
    }

    pub fn is_paused(&self) -> bool {
        matches!(self.phase, Phase::Paused(_))
    }

    /// Whether clients may see the sandbox.
    pub fn is_alive(&self) -> bool {
        self.phase == Phase::Running || self.is_paused()
    }

    /// When the sandbox is killed if it stays paused.
    pub fn expires_at(&self) -> Option<DateTime<Utc>> {
        let Phase::Paused(since) = self.phase else { return None };
        Some(since + self.retention?)
    }
}

impl End {
    pub fn explanation(&self) -> &str {
        match self {
            Self::Killed => "it was killed",
            Self::TimedOut => "its time was up",
            Self::Failed(why) => why,
        }
    }
}

impl Sandbox {
    pub fn new(id: String, config: Config) -> Self {
        let created_at = Utc::now();
        let state =
            State { phase: Phase::Starting, end_at: created_at, retention: config.retention };
        Self {
            id,
            config,
            created_at,
            token: Secret::random(),
            traffic_token: Secret::random(),
            calls: Calls::default(),
            state: watch::Sender::new(state),
            turn: Default::default(),
            held: Default::default(),
            history: Default::default(),
            processes: Default::default(),
            watchers: Default::default(),
        }
    }

    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    pub async fn until(&self, has_come: impl Fn(&State) -> bool) -> State {
        let mut changes = self.state.subscribe();
        // Waiting fails only if the sender is dropped, and `self` owns the sender.
        changes.wait_for(has_come).await.map_or_else(|_| self.state(), |it| it.clone())
    }

    /// When the template's lifetime runs out.
    pub fn latest_end(&self) -> Option<DateTime<Utc>> {
        self.created_at.checked_add_signed(chrono::TimeDelta::from_std(self.config.lifetime?).ok()?)
    }

    /// The time that is `left` from now on, as far as its template allows.
    pub fn deadline(&self, left: Duration) -> DateTime<Utc> {
        let wanted = Utc::now() + left;
        self.latest_end().map_or(wanted, |latest| latest.min(wanted))
    }

    /// Does nothing to a sandbox that is ending already.
    pub fn change(&self, change: impl FnOnce(&mut State)) {
        self.state.send_if_modified(|state| state.end().is_none().then(|| change(state)).is_some());
    }

    /// Marks the sandbox as ending. Its lifecycle task does the rest.
    pub fn end(&self, end: End) {
        self.change(|state| state.phase = Phase::Ending(end));
    }

    pub async fn gone(&self) {
        self.until(|state| matches!(state.phase, Phase::Gone(_))).await;
    }

    /// Says whether the sandbox was running.
    pub async fn pause(self: &Arc<Self>) -> Result<bool> {
        self.switch(None).await
    }

    /// Says whether the sandbox was paused. If so, its timeout becomes `left` from now on.
    pub async fn resume(self: &Arc<Self>, left: Duration) -> Result<bool> {
        self.switch(Some(left)).await
    }

    /// The switch has a task of its own, so that a client that hangs up does not leave it half done.
    async fn switch(self: &Arc<Self>, resumed_for: Option<Duration>) -> Result<bool> {
        let (this, pauses) = (self.clone(), resumed_for.is_none());
        let switch = tokio::spawn(async move {
            let _turn = this.turn.lock().await;
            if this.state().is_paused() == pauses {
                return Ok(false);
            }
            let answer = timeout(TIMEOUT, this.ask::<()>(Request::SetPaused(pauses))).await;
            answer.unwrap_or_else(|_| {
                this.end(End::Failed("its kernel does not answer".into()));
                Err(Error::gone(&this.id, "its kernel does not answer"))
            })?;
            this.change(|state| match resumed_for {
                Some(left) => (state.phase, state.end_at) = (Phase::Running, this.deadline(left)),
                None => state.phase = Phase::Paused(Utc::now()),
            });
            Ok(true)
        });
        switch.await.map_err(std::io::Error::from)?
    }

    pub fn check_running(&self) -> Result<()> {
        let state = self.state();
        match state.end() {
            Some(end) => Err(Error::gone(&self.id, end.explanation())),
            None if state.is_paused() => {
                Err(Error::gone(&self.id, "it is paused; connect to it to resume it"))
            }
            None => Ok(()),
        }
    }

    /// Fails unless the sandbox runs, or was created to be resumed by any request.
    pub async fn wake(self: &Arc<Self>) -> Result<()> {
        if self.config.resumes_itself && self.state().is_paused() {
            self.resume(self.config.timeout.max(Config::DEFAULT_TIMEOUT)).await?;
        }
        self.check_running()
    }

    /// Sleeps until the sandbox has run for `time`, pauses aside.
    pub async fn run_for(&self, mut time: Duration) {
        loop {
            let start = Instant::now();
            if timeout(time, self.until(State::is_paused)).await.is_err() {
                return;
            }
            time = time.saturating_sub(start.elapsed());
            self.until(|state| !state.is_paused()).await;
        }
    }

    /// The error for a call that has broken off.
    pub async fn lost(&self) -> Error {
        let ending = self.until(|state| state.end().is_some());
        let state = timeout(ravelin_control::Call::END_DELAY, ending).await.ok();
        match state.as_ref().and_then(State::end) {
            Some(end) => Error::gone(&self.id, end.explanation()),
            None => Kind::Internal.because(ravelin_control::Call::DROPPED),
        }
    }
}

/// A panic ends the process, so no lock is ever poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
