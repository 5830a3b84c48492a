//! The launcher: starts a sandbox's processes, looks after them, and cleans up.
//!
//! It stays outside the fences, so it believes nothing that the Sentry says, and never blocks on it.
//! It has one thread, which is what lets it fork. Whichever process dies, the others follow: the
//! host kills the gofers and the Sentry with the launcher, and the launcher kills the rest when one
//! of them has gone. The launcher of a container that joins a pod has only a gofer.

mod clients;
mod join;
mod limits;
mod machine;
mod named_sockets;
mod procfs;
mod start;
mod usage;

use std::fs::File;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use ravelin_changes::run::Session;
use ravelin_control::Control;
use ravelin_host::{Child, Orphans};
use ravelin_spec::failure::{Attempt, ExitResult, Failure, Result};
use ravelin_wire::wait_ready;
use rustix::event::PollFlags;

use self::clients::Clients;
pub use self::clients::NoticeRelay;
pub use self::join::Joining;
use self::limits::LimitMonitor;
use self::named_sockets::NamedSockets;
use self::procfs::Processes;
use crate::approval::ApprovalBroker;
use crate::audit::Audit;
use crate::proxies::launcher::{Question, Questions};

/// A running sandbox. Dropping it ends its processes, in the order of these fields.
pub struct Launcher {
    /// Missing if the Sentry is that of a pod which this container has joined.
    sentry: Option<Child>,
    _orphans: Option<Orphans>,
    /// The gofers and their helpers, each with its name for messages.
    helpers: Vec<(&'static str, Child)>,
    /// Missing once the sandbox is ending.
    questions: Option<Questions>,
    /// Why the Sentry has exited, if it has said so.
    failure: Option<Failure>,
    processes: Processes,
    named_sockets: NamedSockets,
    approvals: Option<ApprovalBroker>,
    pub control: Arc<Control>,
    clients: Clients,
    limits: LimitMonitor,
    audit: Option<Audit>,
    changes: Option<Session>,
    /// Keeps a snapshot from being removed while the sandbox reads files from it.
    _snapshot: Option<File>,
    /// Keeps the image from being pruned.
    _image: Option<Arc<ravelin_images::Image>>,
}

type Polled = ControlFlow<ExitResult, Vec<bool>>;

const NETWORK_GOFER: &str = "network gofer";

impl Launcher {
    /// Waits for the sandbox or for `own`, and does one round of work for the sandbox. Says which of
    /// `own` are ready, or else how the sandbox has ended.
    pub fn poll(&mut self, own: &[(BorrowedFd, PollFlags)]) -> Polled {
        self.try_poll(own).unwrap_or_else(|failure| Break(Err(failure)))
    }

    fn try_poll(&mut self, own: &[(BorrowedFd, PollFlags)]) -> Result<Polled> {
        // Checked in every round, so that no flood of questions puts the timeout off.
        let time_left = self.limits.time_left();
        if time_left.is_some_and(|left| left.is_zero()) {
            self.collect_changes();
            self.sentry.iter().for_each(Child::kill);
            return Ok(Break(Ok(self.limits.time_out())));
        }
        let ours = self.questions.iter().map(AsFd::as_fd).chain(self.clients.sockets());
        let sources = Vec::from_iter(own.iter().copied().chain(ours.map(|fd| (fd, PollFlags::IN))));
        let mut ready = wait_ready(&sources, time_left).to("wait for the sandbox")?;
        let ours = ready.split_off(own.len());
        if ours[0] && !self.answer()? {
            return Ok(Break(self.conclude(None)));
        }
        self.clients.forward(&ours[1..], &self.control);
        Ok(Continue(ready))
    }

    /// From now on, the requests of whoever connects to `listener` are passed to the Sentry.
    pub fn listen(&mut self, listener: OwnedFd) {
        self.clients.listener = Some(listener);
    }

    /// From now on, what this process and its children write to `notices` goes to every client.
    pub fn relay(&mut self, notices: NoticeRelay) {
        self.clients.notices = Some(notices);
    }

    /// Takes the clients, so that they can hear how the sandbox has ended.
    pub fn take_clients(&mut self) -> Clients {
        self.clients.listener = None;
        std::mem::take(&mut self.clients)
    }

    /// Has the host kill a guest process, and none of ours, when the sandbox's cgroup is out of memory.
    pub fn protect_from_oom(&self) {
        self.sentry.as_ref().inspect(|_| self.processes.protect_from_oom());
    }

    /// The Sentry's id in the host's `/proc`.
    pub fn sentry_id(&self) -> i32 {
        self.processes.sentry
    }

    /// Answers one question, and says whether the Sentry is still there.
    fn answer(&mut self) -> Result<bool> {
        let Some(sentry) = &self.questions else { return Ok(false) };
        let Some(question) = sentry.receive() else { return Ok(false) };
        match question {
            Question::Stub(stub, topic) => self.processes.answer(stub, topic, sentry),
            Question::Memory(accuracy) => sentry.offer(&vec![self.processes.memory(accuracy)]),
            Question::CpuTime => sentry.offer(&vec![self.processes.cpu_time().as_nanos() as u64]),
            Question::Connect { grant, is_datagram } => {
                match self.named_sockets.connect(grant, is_datagram) {
                    Ok(socket) => _ = sentry.try_send(&Vec::new(), &[socket.as_fd()]),
                    Err(errno) => sentry.offer(&vec![errno.raw_os_error() as u64]),
                }
            }
            Question::JoinCgroup => {
                let members = self.processes.members()?;
                let has_joined = members.map_or(Ok(false), |it| self.limits.join_cgroup(&it))?;
                has_joined.then(|| self.protect_from_oom());
                sentry.offer(&vec![has_joined.into()]);
            }
            report => self.take_report(report),
        }
        Ok(self.failure.is_none())
    }

    fn take_report(&mut self, report: Question) {
        match report {
            Question::LimitEvent(event) => self.limits.record(event),
            Question::NoTemplate => {
                let notice = "no more programs can start: both template stubs were killed at once";
                self.limits.notify(notice.into(), false);
            }
            Question::Failed(failure) => self.failure = Some(failure),
            _ => {}
        }
    }

    /// Takes the reports that were still queued when the command exited, and answers nothing more.
    fn take_last_reports(&mut self) {
        let Some(sentry) = self.questions.take() else { return };
        // After this the Sentry can add no more, so the loop ends.
        let _ = rustix::net::shutdown(&sentry, rustix::net::Shutdown::Read);
        while let Some(report) = sentry.receive() {
            self.take_report(report);
        }
    }

    /// If there are changes to keep, ends the guest's processes and waits until all is saved.
    fn collect_changes(&mut self) {
        if self.changes.is_some() {
            // A guest that waited for an answer could not be ended.
            self.take_last_reports();
            // Clients must not take the Sentry, which stays to save, for a running sandbox.
            let _ = rustix::net::shutdown(&self.control, rustix::net::Shutdown::Write);
        }
        self.changes.iter_mut().for_each(Session::collect);
    }

    /// Gives the sandbox's result, from that of its main command. `None` means that the Sentry has
    /// gone or broken the protocol.
    pub fn conclude(&mut self, result: Option<ExitResult>) -> ExitResult {
        self.take_last_reports();
        self.collect_changes();
        // Without its gofer, the Sentry can report only the consequences.
        self.check_children()?;
        if let Some((_, gofer)) = self.helpers.iter_mut().find(|(name, _)| *name == NETWORK_GOFER) {
            // The network gofer may still be sending the guest's last bytes, for a limited time.
            self.sentry.iter().for_each(Child::kill);
            gofer.join().to("end the network gofer")?;
        }
        result.or(self.failure.take().map(Err)).unwrap_or_else(|| match &mut self.sentry {
            Some(sentry) => {
                Err(self.limits.explain_end("Sentry", sentry.finish().to("end the Sentry")?))
            }
            None => Err(join::pod_has_ended()),
        })
    }

    /// Fails if a process that the sandbox needs has failed. Call it on each `SIGCHLD`.
    pub fn check_children(&mut self) -> Result<()> {
        self.audit.iter_mut().try_for_each(Audit::check)?;
        if self.changes.as_mut().is_some_and(Session::has_failed) {
            // It also ends when the Sentry has failed, and the Sentry has then said why.
            self.take_last_reports();
            let cause = self.failure.take();
            return Err(cause.unwrap_or_else(|| Failure::new("the saver has ended unexpectedly")));
        }
        let broker = self.approvals.as_mut().and_then(|it| it.process.as_mut());
        let helpers = self.helpers.iter_mut().map(|(name, child)| (*name, child));
        for (name, child) in broker.map(|it| ("approval broker", it)).into_iter().chain(helpers) {
            // Each exits cleanly only once the Sentry has hung up.
            if let Some(status) = child.try_wait().filter(|status| !status.success()) {
                return Err(self.limits.explain_end(name, status));
            }
        }
        Ok(())
    }

    /// Ends the sandbox, keeps its changes, and puts `result` in its audit log. A failure of either
    /// replaces the result.
    pub fn close(mut self, result: ExitResult) -> ExitResult {
        self.collect_changes();
        let (audit, changes) = (self.audit.take(), self.changes.take());
        // The Sentry and the gofer each take a while to exit, so kill both before waiting.
        self.sentry.iter().chain([&self.helpers[0].1]).for_each(Child::kill);
        drop(self);
        let result = changes.into_iter().fold(result, |result, it| it.finish(result));
        audit.into_iter().fold(result, |result, audit| audit.finish(result))
    }
}
