//! The supply of fresh stubs, of which each `execve` takes one.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use ravelin_abi::Result;

use super::Shared;
use super::context::MailboxContext;
use super::supervisor::Thread;
use crate::stub::Templates;
use crate::sync::{Mutex, rank};

/// A sandbox that has run this many programs will run more, so a stub is forked ahead of need.
const TAKEN_BEFORE_FORKING_AHEAD: usize = 8;

pub struct FreshStubs {
    shared: Arc<Shared>,
    template_thread: Arc<Thread>,
    state: Mutex<State, { rank::FRESH_STUBS }>,
}

#[derive(Default)]
struct State {
    /// Set, and the supervisor's threads started, when the first stub is taken.
    templates: Option<Arc<Templates<MailboxContext>>>,
    taken: usize,
    ahead: Option<Receiver<Option<MailboxContext>>>,
}

impl FreshStubs {
    pub fn new(shared: Arc<Shared>, template_thread: Arc<Thread>) -> Self {
        Self { shared, template_thread, state: Mutex::default() }
    }

    pub fn take(&self) -> Result<MailboxContext> {
        let mut state = self.state.lock();
        let templates = match &state.templates {
            Some(templates) => templates.clone(),
            None => {
                self.shared.supervisor.start()?;
                let first =
                    MailboxContext::template(self.shared.clone(), self.template_thread.clone())?;
                state.templates.insert(Templates::new(first)).clone()
            }
        };
        state.taken += 1;
        if state.taken == TAKEN_BEFORE_FORKING_AHEAD {
            state.ahead = Some(fork_ahead(templates.clone()));
        }
        let ready = state.ahead.as_ref().and_then(|it| it.try_recv().ok()?);
        drop(state);
        // The host may have killed a stub while it waited.
        let ready = ready.filter(|it| !it.channel.slot().mailbox().is_closed());
        ready.map_or_else(|| templates.fork(MailboxContext::fork_stub), Ok)
    }
}

/// Starts a thread that forks a stub whenever the last has been received, until the receiver is
/// dropped. Without that thread, stubs are forked on demand.
fn fork_ahead(templates: Arc<Templates<MailboxContext>>) -> Receiver<Option<MailboxContext>> {
    let (sender, receiver) = mpsc::sync_channel(0);
    let fork = move || {
        templates.fork(MailboxContext::fork_stub).ok().inspect(|it| it.channel.let_stub_sleep())
    };
    let _ = thread::Builder::new()
        .name("fork-ahead".into())
        .spawn(move || while sender.send(fork()).is_ok() {});
    receiver
}
