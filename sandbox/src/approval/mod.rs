//! The approval broker: the process that answers the network gofer's questions under `--ask` and
//! `--hook`.
//!
//! The broker has the caller's rights, and no channel to the Sentry. Each question has a thread, and
//! a socket of its own for the answer. Whatever goes wrong, the answer is no.

mod hook;
mod prompt;
mod screen;

use std::collections::HashMap;
use std::io::{self, PipeReader};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use ravelin_gofer::net::{self, Reason, Subject, Transport, Verdict};
use ravelin_host::{Child, close_all_but, let_go_of_streams};
use ravelin_spec::Oversight;
use ravelin_spec::failure::{Attempt, Result};
use ravelin_wire::{Channel, is_readable, wait_ready};
use rustix::event::PollFlags;
use rustix::process::{PidfdFlags, pidfd_open};

use self::hook::Hook;
use self::prompt::Prompt;
use self::screen::{Redirection, Screen};

/// While this many questions wait, further ones are denied at once.
const MAX_WAITING: usize = 256;
/// More answers than this are not remembered.
const MAX_REMEMBERED: usize = 65_536;
/// How long the launcher waits at the end for a terminal to take the last output.
const FINAL_TIMEOUT: Duration = Duration::from_secs(5);

/// Ordered by how much each allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Answer {
    Never,
    No,
    /// A hook passes the question on to the person.
    Ask,
    Once,
    Always,
}

/// An answer, or why there is none.
type Outcome = Result<Answer, Reason>;

/// The launcher's handle to the broker. It must be dropped after the Sentry and the gofers.
pub struct ApprovalBroker {
    /// Missing only while this is dropped.
    pub process: Option<Child>,
    redirection: Option<Redirection>,
}

impl ApprovalBroker {
    /// With `--ask`, the standard streams that are the terminal pass through the broker from now on.
    /// Also returns the network gofer's channel to the broker.
    pub fn start(oversight: &Oversight) -> Result<(Self, net::ApprovalBroker)> {
        let (questions, gofer) = ravelin_host::channel::<(), Subject>()?;
        let screen = oversight.asks.then(Screen::open).transpose().to("use --ask")?.flatten();
        if oversight.asks && screen.is_none() {
            let text = "warning: --ask has no terminal to ask on, so each answer is no; see --hook";
            ravelin_spec::tell(text);
        }
        let (screen, slave) = screen.unzip();
        let process = Child::fork(&[], |_| {
            let _ = rustix::thread::set_name(c"ravelin-approve");
            let_go_of_streams();
            let own = screen.iter().flat_map(Screen::descriptors);
            let keep = own.chain([0, 1, 2, questions.as_fd().as_raw_fd()]).collect();
            let outcome = close_all_but(keep).and_then(|()| serve(oversight, screen, &questions));
            outcome.to("answer questions").map_or_else(ravelin_spec::report, |()| 0)
        });
        let process = Some(process.to("start the approval broker")?);
        let redirection = slave.flatten().map(Redirection::take).transpose().to("use --ask")?;
        let gofer = gofer.as_fd().try_clone_to_owned().to("start the approval broker")?;
        Ok((Self { process, redirection }, net::ApprovalBroker(gofer)))
    }
}

impl Drop for ApprovalBroker {
    /// The process ends by itself, once it has ended its hooks and shown the last output.
    fn drop(&mut self) {
        self.redirection = None;
        let Some(mut process) = self.process.take() else { return };
        if process.try_wait().is_some() {
            return;
        }
        let end = pidfd_open(process.id(), PidfdFlags::empty());
        if !end.is_ok_and(|end| is_readable(end, Some(FINAL_TIMEOUT))) {
            process.release();
        }
    }
}

/// Returns when the network gofer has gone, and the terminal has shown all.
fn serve(
    oversight: &Oversight,
    screen: Option<Screen>,
    questions: &Channel<(), Subject>,
) -> io::Result<()> {
    let (end, lifeline) = io::pipe()?;
    let prompt = screen.map(|screen| Prompt::new(screen, oversight.timeout)).transpose()?;
    let broker = &Broker {
        hook: oversight.hook.as_deref().map(|program| Hook::new(program, oversight.timeout)),
        asks: oversight.asks,
        prompt,
        remembered: Mutex::default(),
        end,
    };
    // Each thread that answers a question holds a clone, so the count of references counts them.
    let waiting = Arc::new(());
    thread::scope(|scope| {
        let _lifeline = lifeline;
        broker.prompt.iter().try_for_each(|prompt| prompt.screen.relay(scope))?;
        while let Some((subject, mut files)) = questions.receive_with() {
            let Some(asker) = files.pop().map(Channel::<Verdict, ()>::from) else { continue };
            match broker.recall(&subject) {
                Some(verdict) => asker.offer(&verdict),
                None if Arc::strong_count(&waiting) > MAX_WAITING => {
                    asker.offer(&Verdict::Deny(Reason::Flood));
                }
                None => {
                    let waiting = waiting.clone();
                    // If the thread cannot be started, the gofer finds its socket closed.
                    let _ = thread::Builder::new().spawn_scoped(scope, move || {
                        let question = Question { broker, subject, asker: asker.as_fd() };
                        asker.offer(&broker.decide(&question));
                        drop(waiting);
                    });
                }
            }
        }
        Ok(())
    })
}

struct Broker<'a> {
    hook: Option<Hook<'a>>,
    asks: bool,
    /// `None` without a terminal.
    prompt: Option<Prompt>,
    /// The answers that hold for the rest of the run.
    remembered: Mutex<HashMap<Topic, Verdict>>,
    /// Becomes readable once the sandbox has ended.
    end: PipeReader,
}

type Topic = (Option<Transport>, String);

impl Broker<'_> {
    fn decide(&self, question: &Question) -> Verdict {
        let by_hook = self.hook.as_ref().map(|hook| hook.ask(question));
        by_hook.flatten().unwrap_or_else(|| match &self.prompt {
            Some(prompt) => prompt.ask(question),
            None if self.asks => Verdict::Deny(Reason::NoTerminal),
            None => Verdict::Deny(Reason::Hook),
        })
    }

    fn recall(&self, subject: &Subject) -> Option<Verdict> {
        lock(&self.remembered).get(&topic(subject)).copied()
    }
}

struct Question<'a> {
    broker: &'a Broker<'a>,
    subject: Subject,
    asker: BorrowedFd<'a>,
}

impl Question<'_> {
    /// The verdict, if the question was withdrawn or its subject decided while it was queued.
    fn early_verdict(&self) -> Option<Verdict> {
        let is_withdrawn = wait(&[self.asker], Instant::now()).is_some();
        let withdrawn = is_withdrawn.then_some(Verdict::Deny(Reason::Withdrawn));
        withdrawn.or_else(|| self.broker.recall(&self.subject))
    }

    /// Waits until one of `sources` can be read, and gives its index.
    fn wait(&self, sources: &[BorrowedFd], deadline: Instant) -> Result<usize, Reason> {
        // A source that is always readable must not postpone the deadline.
        let is_late = Instant::now() > deadline;
        match wait(&[&[self.broker.end.as_fd()], sources].concat(), deadline) {
            Some(0) => Err(Reason::Withdrawn),
            Some(index) if !is_late => Ok(index - 1),
            _ => Err(Reason::Timeout),
        }
    }

    /// Remembers an `Always` or `Never`. Call this before the next question has its turn.
    fn conclude(&self, outcome: Outcome, by: Reason) -> Verdict {
        let verdict = |by| match outcome {
            Ok(Answer::Once | Answer::Always) => Verdict::Allow(by),
            Ok(Answer::Never | Answer::No | Answer::Ask) => Verdict::Deny(by),
            Err(why) => Verdict::Deny(why),
        };
        let mut remembered = lock(&self.broker.remembered);
        if matches!(outcome, Ok(Answer::Always | Answer::Never))
            && remembered.len() < MAX_REMEMBERED
        {
            remembered.insert(topic(&self.subject), verdict(Reason::Remembered));
        }
        verdict(by)
    }
}

fn topic(subject: &Subject) -> Topic {
    (subject.transport(), subject.to_string())
}

/// The index of the first of `sources` that can be read, unless the deadline comes first.
fn wait(sources: &[BorrowedFd], deadline: Instant) -> Option<usize> {
    let sources = Vec::from_iter(sources.iter().map(|&fd| (fd, PollFlags::IN)));
    let left = deadline.saturating_duration_since(Instant::now());
    wait_ready(&sources, Some(left)).ok()?.iter().position(|&is_ready| is_ready)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
