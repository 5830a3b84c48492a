//! A host process that stands in for a job: it relays signals and the terminal, and hears how the job
//! ends. It believes nothing that the Sentry says.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::io::retry_on_intr;

use super::channel::{Channel, Order, Report};
use super::signals::{self, Event, Signals};
use super::terminal::Terminal;
use crate::failure::{Attempt, Result};

/// Dropping it restores the terminal.
pub struct StandIn {
    pub sentry: Channel<Order, Report>,
    pub terminal: Option<Terminal>,
    pub signals: Signals,
    /// Whether a shell may stop and continue this process.
    pub has_job_control: bool,
}

pub enum News {
    /// Nothing means that the Sentry has gone.
    Report(Option<Report>),
    /// One of this process's own children has changed.
    Child,
    /// The descriptor with this index can be read.
    Readable(usize),
}

impl StandIn {
    /// Also waits for `others`.
    pub fn wait(&self, others: &[BorrowedFd]) -> Result<News> {
        loop {
            let sources = [self.sentry.as_fd(), self.signals.as_fd()]
                .into_iter()
                .chain(others.iter().copied());
            let mut polled: Vec<_> =
                sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            retry_on_intr(|| rustix::event::poll(&mut polled, None)).to("wait for the sandbox")?;
            let ready: Vec<_> = polled.iter().map(|fd| !fd.revents().is_empty()).collect();
            match ready[0].then(|| self.sentry.receive()) {
                // With no terminal there is no shell to give it back to.
                Some(Some(Report::Suspended))
                    if self.terminal.is_some() && self.has_job_control =>
                {
                    self.suspend()
                }
                Some(Some(Report::Suspended)) | None => {}
                Some(report) => return Ok(News::Report(report)),
            }
            match (ready[1].then(|| self.signals.next()).flatten(), &self.terminal) {
                (Some(Event::Child), _) => return Ok(News::Child),
                (Some(Event::Suspend(_)), _) if self.has_job_control => self.suspend(),
                (Some(Event::Resized(_)), Some(terminal)) => self.sentry.offer(&terminal.resize()),
                (Some(Event::Suspend(order) | Event::Resized(order) | Event::Relay(order)), _) => {
                    self.sentry.offer(&order);
                }
                (None, _) => {}
            }
            if let Some(index) = ready[2..].iter().position(|&is_ready| is_ready) {
                return Ok(News::Readable(index));
            }
        }
    }

    fn suspend(&self) {
        self.sentry.offer(&Order::Suspend);
        self.terminal.iter().for_each(Terminal::restore);
        signals::suspend();
        self.terminal.iter().for_each(|terminal| self.sentry.offer(&terminal.resume()));
        self.sentry.offer(&Order::Resume);
    }
}
