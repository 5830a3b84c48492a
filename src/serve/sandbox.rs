//! What the server knows of one sandbox.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use chrono::{DateTime, Utc};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::api::{Charter, History};
use super::call::{Bell, Call};
use super::envd::Process;
use super::error::{Error, Kind, Result};
use super::secret::Secret;
use super::wire::Request;

/// How long a Sentry has to start, or to stop its guests. A stub has a minute for that.
pub const PATIENCE: Duration = Duration::from_secs(90);
/// How long after a call has broken off the end of its sandbox may still be the cause.
const AFTERMATH: Duration = Duration::from_secs(5);

pub struct Sandbox {
    pub id: String,
    pub charter: Charter,
    pub born: DateTime<Utc>,
    /// Opens its commands, files and ports.
    pub token: Secret,
    /// Opens its ports alone.
    pub traffic_token: Secret,
    pub bell: Bell,
    pub life: watch::Sender<Life>,
    /// Held across a pause or a resumption.
    turn: tokio::sync::Mutex<()>,
    /// The bytes that the server holds of its large calls.
    pub held: Arc<AtomicU64>,
    pub history: Mutex<History>,
    pub processes: Mutex<BTreeMap<u32, Arc<Process>>>,
    pub watchers: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<Call>>>>,
}

#[derive(Clone)]
pub struct Life {
    pub phase: Phase,
    /// When it is killed or paused, if it is running by then.
    pub end_at: DateTime<Utc>,
    /// For how long it is kept once it is paused.
    pub retention: Option<Duration>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Phase {
    Starting,
    Running,
    /// With the time from which its retention counts.
    Paused(DateTime<Utc>),
    Ending(End),
    /// Nothing is left of it on the host.
    Gone(End),
}

#[derive(Clone, PartialEq, Eq)]
pub enum End {
    Killed,
    TimedOut,
    Failed(String),
}

impl Life {
    pub fn end(&self) -> Option<&End> {
        match &self.phase {
            Phase::Ending(end) | Phase::Gone(end) => Some(end),
            _ => None,
        }
    }

    pub fn is_paused(&self) -> bool {
        matches!(self.phase, Phase::Paused(_))
    }

    /// Whether clients may know of it.
    pub fn is_alive(&self) -> bool {
        self.phase == Phase::Running || self.is_paused()
    }

    /// When it is killed if it stays paused.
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
    pub fn new(id: String, charter: Charter, bell: Bell) -> Self {
        let born = Utc::now();
        let life = Life { phase: Phase::Starting, end_at: born, retention: charter.retention };
        Self {
            id,
            charter,
            born,
            token: Secret::random(),
            traffic_token: Secret::random(),
            bell,
            life: watch::Sender::new(life),
            turn: Default::default(),
            held: Default::default(),
            history: Default::default(),
            processes: Default::default(),
            watchers: Default::default(),
        }
    }

    pub fn life(&self) -> Life {
        self.life.borrow().clone()
    }

    pub async fn until(&self, has_come: impl Fn(&Life) -> bool) -> Life {
        // That fails only when the sender has gone, which is ours.
        self.life.subscribe().wait_for(has_come).await.map_or_else(|_| self.life(), |it| it.clone())
    }

    /// The end that its template sets.
    pub fn latest_end(&self) -> Option<DateTime<Utc>> {
        self.born.checked_add_signed(chrono::TimeDelta::from_std(self.charter.lifetime?).ok()?)
    }

    /// The time that is `left` from now on, as far as its template allows.
    pub fn deadline(&self, left: Duration) -> DateTime<Utc> {
        let wanted = Utc::now() + left;
        self.latest_end().map_or(wanted, |latest| latest.min(wanted))
    }

    /// Does nothing to one that is ending already.
    pub fn change(&self, change: impl FnOnce(&mut Life)) {
        self.life.send_if_modified(|life| life.end().is_none().then(|| change(life)).is_some());
    }

    /// Its keeper does the rest.
    pub fn end(&self, end: End) {
        self.change(|life| life.phase = Phase::Ending(end));
    }

    pub async fn gone(&self) {
        self.until(|life| matches!(life.phase, Phase::Gone(_))).await;
    }

    /// Says whether it was running.
    pub async fn pause(self: &Arc<Self>) -> Result<bool> {
        self.switch(None).await
    }

    /// Says whether it was paused. If so, it has `left` from now on.
    pub async fn resume(self: &Arc<Self>, left: Duration) -> Result<bool> {
        self.switch(Some(left)).await
    }

    /// It has a task of its own, so that a client that hangs up does not leave it half done.
    async fn switch(self: &Arc<Self>, resumed_for: Option<Duration>) -> Result<bool> {
        let (this, pauses) = (self.clone(), resumed_for.is_none());
        let switch = tokio::spawn(async move {
            let _turn = this.turn.lock().await;
            if this.life().is_paused() == pauses {
                return Ok(false);
            }
            let answer = timeout(PATIENCE, this.ask::<()>(&Request::SetPaused(pauses))).await;
            answer.unwrap_or_else(|_| {
                this.end(End::Failed("its kernel does not answer".into()));
                Err(Error::gone(&this.id, "its kernel does not answer"))
            })?;
            this.change(|life| match resumed_for {
                Some(left) => (life.phase, life.end_at) = (Phase::Running, this.deadline(left)),
                None => life.phase = Phase::Paused(Utc::now()),
            });
            Ok(true)
        });
        switch.await.map_err(std::io::Error::from)?
    }

    pub fn check_running(&self) -> Result<()> {
        let life = self.life();
        match life.end() {
            Some(end) => Err(Error::gone(&self.id, end.explanation())),
            None if life.is_paused() => {
                Err(Error::gone(&self.id, "it is paused; connect to it to resume it"))
            }
            None => Ok(()),
        }
    }

    /// Fails unless it runs, or was created to be resumed by any request.
    pub async fn wake(self: &Arc<Self>) -> Result<()> {
        if self.charter.resumes_itself && self.life().is_paused() {
            self.resume(self.charter.timeout.max(Charter::DEFAULT_TIMEOUT)).await?;
        }
        self.check_running()
    }

    /// Sleeps until the sandbox has run for `time`, pauses aside.
    pub async fn run_for(&self, mut time: Duration) {
        loop {
            let start = Instant::now();
            if timeout(time, self.until(Life::is_paused)).await.is_err() {
                return;
            }
            time = time.saturating_sub(start.elapsed());
            self.until(|life| !life.is_paused()).await;
        }
    }

    /// The error for a call that has broken off.
    pub async fn lost(&self) -> Error {
        let life = timeout(AFTERMATH, self.until(|life| life.end().is_some())).await.ok();
        match life.as_ref().and_then(Life::end) {
            Some(end) => Error::gone(&self.id, end.explanation()),
            None => Kind::Internal
                .because("the sandbox's kernel has dropped the request; it may be at a limit"),
        }
    }
}
