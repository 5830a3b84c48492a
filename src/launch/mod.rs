//! The launcher: starts a sandbox's processes, stands in for its command, and cleans up.
//!
//! It stays outside the fences, so it believes nothing that the Sentry says. It has one thread,
//! which is what lets it fork. Whichever process dies, the others follow: the host kills the gofer
//! and the Sentry with the launcher, and the launcher kills each when the other has gone.

pub mod channel;
mod machine;
mod meter;
mod network;
mod process;
mod signals;
mod streams;
mod terminal;

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::process::ExitStatus;

use ravelin_gofer::Client;
use rustix::event::{PollFd, PollFlags};
use rustix::io::retry_on_intr;

use self::channel::{Channel, Order, Report, Verdict};
use self::meter::Census;
pub use self::meter::RemoteMeter;
pub use self::network::Sockets;
use self::process::Child;
pub use self::process::{exit, wipe_environment};
pub use self::signals::ignored_signals;
use self::signals::{Event, Signals};
pub use self::streams::Streams;
use self::terminal::Terminal;
use crate::confine::namespaces;
use crate::failure::{Attempt, Failure, Result};
use crate::roles::{self, sentry::Boot};
use crate::spec::SandboxSpec;

/// Runs a sandbox to its end, and gives the exit status. Of the launcher's descriptors, the sandbox
/// gets the standard streams and `log`.
pub fn run(spec: SandboxSpec, log: Option<RawFd>) -> Verdict {
    process::raise_descriptor_limit();
    let signals = Signals::catch().to("catch signals")?;
    let reports = || log.into_iter().chain([libc::STDERR_FILENO]);

    let (network, network_gofer) = network::open(&spec.network, reports())?;
    let (gofer_socket, served) = channel::socket_pair()?;
    let keep = reports().chain([served.as_raw_fd()]).collect();
    let gofer = Child::spawn(&[], keep, |_| roles::gofer::run(&spec.policy(), served));
    let gofer = gofer.to("start the gofer")?;

    let terminal = Terminal::take(spec.strace).to("set up the terminal")?;
    let streams = Streams::take(terminal.as_ref()).to("pass on the standard streams")?;
    let (control, launcher) = Channel::pair()?;
    let (questions, meter) = Channel::pair()?;
    let sockets = [gofer_socket.as_fd(), launcher.as_fd(), meter.as_fd()].map(|fd| fd.as_raw_fd());
    let keep = reports().chain(sockets).chain(streams.descriptors());
    let keep = keep.chain(network.descriptors()).collect();
    let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let (gofer_client, meter) = (Client::new(gofer_socket, owner), RemoteMeter::new(meter));
    let machine = machine::describe();
    let boot = Boot { spec, machine, streams, gofer: gofer_client, sockets: network, meter };
    let sentry = Child::spawn(&namespaces::CHOICES, keep, |in_namespaces| {
        roles::sentry::run(boot, launcher, in_namespaces)
    });
    let sentry = sentry.to("start the Sentry")?;
    streams::let_go();

    let census = Census::new(sentry.pid());
    Sandbox { sentry, gofer, network_gofer, control, questions, census, terminal, signals }
        .supervise()
}

/// A running sandbox. Dropping it ends its processes, and only then restores the terminal.
struct Sandbox {
    sentry: Child,
    gofer: Child,
    network_gofer: Option<Child>,
    control: Channel<Order, Report>,
    questions: meter::Questions,
    census: Census,
    terminal: Option<Terminal>,
    signals: Signals,
}

impl Sandbox {
    fn supervise(&mut self) -> Verdict {
        loop {
            let sources = [self.control.as_fd(), self.signals.as_fd(), self.questions.as_fd()];
            let mut ready = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            retry_on_intr(|| rustix::event::poll(&mut ready, None)).to("wait for the sandbox")?;
            let [reported, signalled, asked] = ready.map(|fd| !fd.revents().is_empty());
            match reported.then(|| self.control.receive()) {
                // With no terminal there is no shell to give it back to.
                Some(Some(Report::Suspended)) if self.terminal.is_none() => {}
                Some(Some(Report::Suspended)) => self.react(Event::Suspend)?,
                Some(Some(Report::Ended(verdict))) => return self.conclude(Some(verdict)),
                Some(None) => return self.conclude(None),
                None => {}
            }
            if signalled && let Some(event) = self.signals.next() {
                self.react(event)?;
            }
            if asked {
                let Some(question) = self.questions.receive() else { return self.verdict() };
                self.census.answer(question, &self.questions);
            }
        }
    }

    fn react(&mut self, event: Event) -> Result<()> {
        match (event, &self.terminal) {
            (Event::Child, _) => self.check_gofer()?,
            (Event::Resized(_), Some(terminal)) => self.control.offer(&terminal.resize()),
            (Event::Resized(order) | Event::Relay(order), _) => self.control.offer(&order),
            (Event::Suspend, terminal) => {
                self.control.offer(&Order::Suspend);
                terminal.iter().for_each(Terminal::restore);
                signals::suspend();
                terminal.iter().for_each(|terminal| self.control.offer(&terminal.resume()));
                self.control.offer(&Order::Resume);
            }
        }
        Ok(())
    }

    fn verdict(&mut self) -> Verdict {
        loop {
            match self.control.receive() {
                Some(Report::Suspended) => {}
                Some(Report::Ended(verdict)) => return self.conclude(Some(verdict)),
                None => return self.conclude(None),
            }
        }
    }

    fn conclude(&mut self, verdict: Option<Verdict>) -> Verdict {
        // Without its gofer, the Sentry can report only the consequences.
        self.check_gofer()?;
        if let Some(network_gofer) = &mut self.network_gofer {
            // It may still be sending the guest's last bytes, and gives that a few seconds.
            self.sentry.kill();
            network_gofer.join().to("end the network gofer")?;
        }
        verdict.unwrap_or_else(|| Err(died("Sentry", self.sentry.finish().to("end the Sentry")?)))
    }

    /// A gofer exits cleanly only once the Sentry has hung up.
    fn check_gofer(&mut self) -> Result<()> {
        let check = |role, gofer: &mut Child| {
            let failure = gofer.try_wait().filter(|status| !status.success());
            failure.map_or(Ok(()), |status| Err(died(role, status)))
        };
        check("gofer", &mut self.gofer)?;
        self.network_gofer.iter_mut().try_for_each(|gofer| check("network gofer", gofer))
    }
}

fn died(role: &str, status: ExitStatus) -> Failure {
    Failure::new(format_args!("the {role} ended unexpectedly ({status})"))
}
