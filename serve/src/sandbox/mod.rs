//! What the server knows of one sandbox.

mod call;
mod event;
mod gate;
mod input;
mod order;
mod process;
mod registry;
mod usage;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use chrono::{DateTime, Utc};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use self::call::Calls;
pub use self::call::{Call, malformed};
pub use self::event::{Event, Events, envelope, events};
pub use self::gate::Link;
pub use self::order::{Order, Orders, Purpose};
pub use self::process::{Attachment, Process, ProcessRequest};
pub use self::registry::{Registry, over_quota};
use self::usage::History;
pub use self::usage::Sample;
use crate::config::DEFAULT_TENANT;
use crate::config::{Config, NetworkRules};
use crate::error::{Error, Kind, Result};
use crate::log::{Keep, Log};
use crate::secret::{self, Secret};
use crate::store::{Record, Role};
use crate::sync::lock;
use crate::tenant::Tenant;
use crate::visits::Visits;

/// How long a Sentry has to start, or to stop its guests. A stub has a minute for that.
pub const TIMEOUT: Duration = Duration::from_secs(90);
/// Where ports are public, an id is all that keeps strangers from them.
const ID_BYTES: usize = 12;
const MOST_LOG_ENTRIES: usize = 1000;

pub fn new_id() -> String {
    secret::random_hex(ID_BYTES)
}

pub fn is_id(text: &str) -> bool {
    text.len() == 2 * ID_BYTES && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub struct Sandbox {
    pub id: String,
    pub tenant: Arc<Tenant>,
    /// What it was created with. [`Self::current_config`] has later changes too.
    pub config: Config,
    pub new_rules: Mutex<Option<NetworkRules>>,
    /// Whether the server has started it for a template, and not for a client.
    pub is_internal: bool,
    /// Is held while the code interpreter is started in it.
    pub interpreter_start: tokio::sync::Mutex<()>,
    pub log: Log,
    pub created_at: DateTime<Utc>,
    /// Gives access to the sandbox's commands, files and ports.
    pub token: Secret,
    /// Gives access to the ports alone.
    pub traffic_token: Secret,
    pub calls: Calls,
    /// In a cluster, the requests for it. They are shut when it is to move to another replica.
    pub visits: Visits,
    pub state: watch::Sender<State>,
    /// Its lifecycle task carries these out, one at a time.
    orders: mpsc::Sender<Order>,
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
    /// How long it had run before `running_since`.
    has_run: Duration,
    running_since: Option<Instant>,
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
    /// It is on disk, for the next server.
    Parked,
}

impl State {
    pub fn run_until(&mut self, end_at: DateTime<Utc>) {
        (self.phase, self.end_at) = (Phase::Running, end_at);
        self.running_since.get_or_insert_with(Instant::now);
    }

    pub fn pause(&mut self, since: DateTime<Utc>) {
        (self.phase, self.has_run) = (Phase::Paused(since), self.run_time());
        self.running_since = None;
    }

    /// How long it has run in this server, pauses aside.
    pub fn run_time(&self) -> Duration {
        self.has_run + self.running_since.map_or(Duration::ZERO, |it| it.elapsed())
    }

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
            Self::Parked => "it was saved for the next server",
        }
    }

    /// What the clients of the sandbox `id` are told.
    pub fn error(&self, id: &str) -> Error {
        match self {
            Self::Parked => Kind::Unavailable.because(format!(
                "the server is shutting down, and has saved sandbox {id}; connect to it again"
            )),
            _ => Error::gone(id, self.explanation()),
        }
    }
}

impl Sandbox {
    /// Also returns what its lifecycle task is to listen to.
    pub fn new(id: String, tenant: Arc<Tenant>, mut config: Config) -> (Self, Orders) {
        config.tenant = Some(tenant.name.clone()).filter(|it| it != DEFAULT_TENANT);
        let (created_at, (orders, inbox)) = (Utc::now(), mpsc::channel(1));
        let state = State {
            phase: Phase::Starting,
            end_at: created_at,
            retention: config.retention,
            has_run: Duration::ZERO,
            running_since: None,
        };
        let sandbox = Self {
            id,
            tenant,
            config,
            new_rules: Mutex::default(),
            is_internal: false,
            interpreter_start: Default::default(),
            log: Log::new(Keep::Last(MOST_LOG_ENTRIES)),
            created_at,
            token: Secret::random(),
            traffic_token: Secret::random(),
            calls: Calls::default(),
            visits: Visits::default(),
            state: watch::Sender::new(state),
            orders,
            held: Default::default(),
            history: Default::default(),
            processes: Default::default(),
            watchers: Default::default(),
        };
        (sandbox, inbox)
    }

    pub fn current_config(&self) -> Config {
        let mut config = self.config.clone();
        lock(&self.new_rules).clone().into_iter().for_each(|it| config.set_network(it));
        config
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

    pub fn check_running(&self) -> Result<()> {
        let state = self.state();
        match state.end() {
            Some(end) => Err(end.error(&self.id)),
            None if state.is_paused() => {
                Err(Error::gone(&self.id, "it is paused; connect to it to resume it"))
            }
            None => Ok(()),
        }
    }

    /// Sleeps until the sandbox's [run time](State::run_time) is `due`.
    pub async fn run_to(&self, due: Duration) {
        loop {
            let state = self.until(|state| state.phase == Phase::Running).await;
            match due.checked_sub(state.run_time()) {
                Some(left) => sleep(left).await,
                None => return,
            }
        }
    }

    /// The error for a call that has broken off.
    pub async fn lost(&self) -> Error {
        let has_stopped = |state: &State| state.end().is_some() || state.is_paused();
        let _ = timeout(ravelin_control::Call::END_DELAY, self.until(has_stopped)).await;
        let dropped = || Kind::Internal.because(ravelin_control::Call::DROPPED);
        self.check_running().err().unwrap_or_else(dropped)
    }

    /// A record for a save that begins now. It has no processes yet.
    pub fn record(&self, has_memory: bool, role: Role) -> Record {
        let mut config = self.current_config();
        // A rule may have a credential, and no copy takes its rules from a record.
        if !matches!(role, Role::Sandbox(_)) {
            config.header_rules = Default::default();
            config.network.as_object_mut().map(|it| it.remove("rules"));
        }
        Record::new(self.id.clone(), config, self.size(), has_memory, role)
    }

    pub fn processes(&self) -> Vec<Arc<Process>> {
        lock(&self.processes).values().cloned().collect()
    }
}
