//! The launcher's part in a sandbox's limits: the timeout, the control group, and telling of each
//! limit that is met. The rest is [the Sentry's](ravelin_sentry::limits).

use std::collections::VecDeque;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ravelin_gofer::Journal;
use ravelin_host::cgroup::{OomKills, Transient};
use ravelin_sentry::GroupLimits;
use ravelin_sentry::limits::{LimitEvent, Reserve, ResourceKind, Victim};
use ravelin_spec::Limits;
use ravelin_spec::failure::{Failure, Result};
use ravelin_spec::quantity::show_size;
use rustix::event::PollFlags;
use tracing::{info, warn};

use crate::audit::Note;

/// The user gets no more notices than this. The log has all of them.
const MOST_NOTICES: usize = 20;

/// How long the last notices wait for room on standard error, which the caller may not be reading.
const FINAL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct LimitMonitor {
    limits: Limits,
    deadline: Option<Instant>,
    group: Option<Transient>,
    /// How many of the cgroup's OOM kills have been attributed to a process.
    explained_kills: u64,
    /// Tells whether the host has killed a process for want of memory.
    pub host_kills: OomKills,
    notices: usize,
    /// The notices that wait for room on standard error.
    untold: VecDeque<String>,
    journal: Option<Rc<Journal<Note>>>,
}

/// A limit that was met.
enum Event {
    Timeout,
    /// The host's victim may be unknown.
    OutOfMemory(Option<Victim>),
    Refused {
        kind: ResourceKind,
        most: u64,
    },
    /// The sandbox has reached the reserve that it must leave to the host.
    Reserved(Reserve, Option<Victim>),
    HostOutOfMemory(Victim),
}

impl LimitMonitor {
    /// Starts the clock.
    pub fn new(limits: Limits, journal: Option<Rc<Journal<Note>>>) -> Self {
        let mut monitor = Self::default();
        monitor.deadline = limits.timeout.map(|timeout| Instant::now() + timeout);
        (monitor.limits, monitor.journal) = (limits, journal);
        monitor
    }

    /// Why one of the sandbox's own processes has ended, though it was not asked to.
    pub fn explain_end(&mut self, role: &str, status: ExitStatus) -> Failure {
        match status.signal() == Some(libc::SIGKILL) {
            true if self.has_unexplained_kills() => {
                self.explained_kills += 1;
                Failure::new(format_args!(
                    "the sandbox ran out of memory, and the host killed the {role}; raise --memory"
                ))
            }
            true if self.host_kills.explain_one() => {
                Failure::new(format_args!("the host ran out of memory, and killed the {role}"))
            }
            _ => Failure::new(format_args!("the {role} ended unexpectedly ({status})")),
        }
    }

    /// How long the sandbox may still run.
    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// Puts processes in a control group that has the limits, and says whether the host allowed that.
    pub fn join_cgroup(&mut self, members: &[i32]) -> Result<bool> {
        // The Sentry counts guest tasks exactly. This limit bounds host threads: each guest thread
        // takes two, KVM adds one to a process, and a few are kept spare.
        let tasks = self.limits.of_group().tasks.map(|count| 4 * count + 128);
        if self.group.is_some() {
            return Err(ravelin_wire::malformed().into());
        }
        match Transient::make(GroupLimits { tasks, ..self.limits.of_group() }) {
            Ok(group) => {
                let group = self.group.insert(group);
                members.iter().try_for_each(|&pid| group.add(pid))?;
                info!("a cgroup holds the sandbox to its limits");
            }
            Err(why) => info!("the Sentry holds the sandbox to its limits: {}", why.message),
        }
        Ok(self.group.is_some())
    }

    pub fn record(&mut self, event: LimitEvent) {
        match event {
            LimitEvent::Refused { kind, most } => self.report(Event::Refused { kind, most }),
            LimitEvent::Killed(victim) => self.report(Event::OutOfMemory(Some(victim))),
            LimitEvent::Lost(victim) if self.has_unexplained_kills() => {
                self.explained_kills += 1;
                self.report(Event::OutOfMemory(Some(victim)));
            }
            LimitEvent::Lost(victim) if self.host_kills.explain_one() => {
                self.report(Event::HostOutOfMemory(victim))
            }
            LimitEvent::Reserved(reserve) => self.report(Event::Reserved(reserve, None)),
            LimitEvent::KilledForReserve(reserve, victim) => {
                self.report(Event::Reserved(reserve, Some(victim)))
            }
            LimitEvent::Lost(Victim { pid, name }) => {
                warn!(pid, name, "the host has killed a stub")
            }
            LimitEvent::KilledByPlatform(Victim { pid, name }, diagnosis) => {
                self.notify(format!("killed process {pid}, {name:.16}: {diagnosis:.200}"), false);
            }
        }
    }

    /// Reports that the sandbox was killed for its timeout, and returns the exit status.
    pub fn time_out(&mut self) -> u8 {
        self.report(Event::Timeout);
        Failure::TIMED_OUT
    }

    fn has_unexplained_kills(&self) -> bool {
        self.group.as_ref().is_some_and(|group| group.memory_kills() > self.explained_kills)
    }

    /// Every limit that is met passes through here. All are logged, and the user is told of those
    /// that a flag sets or lifts.
    fn report(&mut self, event: Event) {
        let GroupLimits { memory, tasks: pids, .. } = self.limits.of_group();
        let (disk, timeout) = (self.limits.disk_bytes(), self.limits.timeout);
        let memory = memory.map(|bytes| format!("--memory {}", show_size(bytes)));
        let is_last = matches!(event, Event::Timeout);
        let (what, flag) = match &event {
            Event::Timeout => {
                let flag = timeout.map(|it| format!("--timeout {it:?}"));
                ("out of time: killed the sandbox".into(), flag)
            }
            Event::OutOfMemory(Some(Victim { pid, name })) => {
                (format!("out of memory: killed process {pid}, {name:.16}"), memory)
            }
            Event::OutOfMemory(None) => ("out of memory: killed a process".into(), memory),
            Event::HostOutOfMemory(Victim { pid, name }) => (
                format!("out of memory: the host killed process {pid}, {name:.16}"),
                Some("the host or Ravelin's cgroup has no more".into()),
            ),
            Event::Reserved(reserve, victim) => {
                let (resource, refused, flag) = match reserve {
                    Reserve::Memory => ("memory", "more files in memory", "--memory"),
                    Reserve::Tasks => ("threads", "more threads and processes", "--pids"),
                    Reserve::Disk => ("disk", "more data", "--disk"),
                };
                let what = match victim {
                    Some(Victim { pid, name }) => {
                        format!("out of {resource}: killed process {pid}, {name:.16}")
                    }
                    None => format!("no room for {refused}"),
                };
                let hint =
                    format!("the host is nearly out of {resource}; {flag} none lifts this limit");
                (what, Some(hint))
            }
            &Event::Refused { kind, most } => {
                let flag = match kind {
                    ResourceKind::Tasks if pids.is_some() => Some(format!("--pids {most}")),
                    ResourceKind::Tasks if self.limits.reserves().tasks && memory.is_none() => {
                        Some("the default; --pids sets another limit".into())
                    }
                    ResourceKind::Disk => disk.map(|bytes| format!("--disk {}", show_size(bytes))),
                    _ if kind.follows_memory(most) => memory,
                    _ => None,
                };
                (format!("no room for more than {most} {}", kind.info().name), flag)
            }
        };
        warn!("{what}");
        self.journal.as_ref().inspect(|journal| journal.record(&self.note(&event, &what)));
        if let Some(flag) = flag {
            self.notify(format!("{what} ({flag})"), is_last);
        }
    }

    /// The audit note for `event`. A limit is named after its flag, if it has one.
    fn note(&self, event: &Event, message: &str) -> Note {
        let (memory, timeout) = (self.limits.of_group().memory, self.limits.timeout);
        let (name, most, pid) = match *event {
            Event::Timeout => ("timeout", timeout.map(|it| it.as_millis() as u64), None),
            Event::OutOfMemory(ref victim) => ("memory", memory, victim.as_ref().map(|it| it.pid)),
            Event::HostOutOfMemory(ref victim) => ("memory", None, Some(victim.pid)),
            Event::Reserved(reserve, ref victim) => {
                let name = match reserve {
                    Reserve::Memory => "memory",
                    Reserve::Tasks => "pids",
                    Reserve::Disk => "disk",
                };
                (name, None, victim.as_ref().map(|it| it.pid))
            }
            Event::Refused { kind: ResourceKind::Tasks, most } => ("pids", Some(most), None),
            Event::Refused { kind: ResourceKind::Disk, most } => ("disk", Some(most), None),
            Event::Refused { kind, most } => (kind.info().name, Some(most), None),
        };
        Note::Limit { name: name.into(), most, pid, message: message.into() }
    }

    pub fn notify(&mut self, notice: String, is_last: bool) {
        self.notices += 1;
        if self.notices <= MOST_NOTICES || is_last {
            self.untold.push_back(notice);
        }
        // A launcher that waited for a full pipe would enforce nothing meanwhile.
        self.tell(Duration::ZERO);
    }

    fn tell(&mut self, timeout: Duration) {
        let stderr = [(rustix::stdio::stderr(), PollFlags::OUT)];
        let has_room = || ravelin_wire::wait_ready(&stderr, Some(timeout)).is_ok_and(|it| it[0]);
        while let Some(notice) = self.untold.pop_front_if(|_| has_room()) {
            ravelin_spec::tell(&notice);
        }
    }
}

impl Drop for LimitMonitor {
    fn drop(&mut self) {
        if self.has_unexplained_kills() {
            self.report(Event::OutOfMemory(None));
        }
        self.group = None;
        self.tell(FINAL_TIMEOUT);
    }
}
