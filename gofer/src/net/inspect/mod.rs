//! Finds the server names in what a guest sends, and holds the bytes back until each is admitted.
//!
//! The first bytes tell the protocol. TLS names its server once, and HTTP in every request. Any
//! other protocol passes unread, except on a web port. What looks like TLS or HTTP but does not
//! parse is refused, since a server might make more of it.

mod answers;
mod http;
#[cfg(test)]
mod tests;

use std::mem;

use rustls::server::Acceptor;

use self::answers::Answers;
use super::rule::Name;

/// The most that is held back: a TLS hello, or the head of an HTTP request.
const MAX_HELD: usize = 64 << 10;

/// Says whether a server may be spoken to. `None` stands for one whose name cannot be told.
pub trait Admit: Fn(Option<Name>) -> bool {}
impl<T: Fn(Option<Name>) -> bool> Admit for T {}

#[derive(Debug, PartialEq, Eq)]
pub struct Refused;

pub struct Inspector<A> {
    admit: A,
    state: State,
    /// What has not been cleared.
    held: Vec<u8>,
    /// How much of `held` has gone ahead all the same.
    ahead: usize,
    answers: Answers,
}

enum State {
    /// The protocol is not known yet. On a web port it must be TLS or HTTP.
    Opening {
        is_web: bool,
    },
    /// With how much of the held bytes the parser has had.
    Tls(Box<Acceptor>, usize),
    Http(http::Part),
    Unread,
}

/// What a look at some bytes has found.
enum Step {
    /// It takes more of them to tell.
    Wait,
    /// So many are cleared, and then comes this.
    Clear(usize, State),
    Refuse,
}

impl<A: Admit> Inspector<A> {
    pub fn new(is_web: bool, admit: A) -> Self {
        Self {
            admit,
            state: State::Opening { is_web },
            held: Vec::new(),
            ahead: 0,
            answers: Answers::new(),
        }
    }

    /// For a connection that may carry anything.
    pub fn idle(admit: A) -> Self {
        Self { state: State::Unread, ..Self::new(false, admit) }
    }

    /// Takes note of the next bytes from the server.
    pub fn overhear(&mut self, chunk: &[u8]) {
        self.answers.follow(chunk);
    }

    /// Takes the next bytes from the guest, and leaves in their place those that may be sent.
    pub fn filter(&mut self, chunk: &mut Vec<u8>) -> Result<(), Refused> {
        if matches!(self.state, State::Unread) {
            return Ok(());
        }
        let mut bytes = mem::take(&mut self.held);
        bytes.append(chunk);
        let mut cleared = 0;
        while cleared < bytes.len() {
            match self.step(&bytes[cleared..]) {
                Step::Clear(len, next) => (cleared, self.state) = (cleared + len, next),
                Step::Wait if bytes.len() - cleared <= MAX_HELD => break,
                Step::Wait => return Err(self.refuse_unnamed()),
                Step::Refuse => return Err(Refused),
            }
        }
        self.held = bytes[cleared..].into();
        // Some other protocol may wait for an answer to what could yet become a request line. No
        // web server acts on that before it ends.
        let goes_ahead = matches!(self.state, State::Opening { is_web: false });
        let end = if goes_ahead { bytes.len() } else { cleared.max(self.ahead) };
        chunk.extend(&bytes[self.ahead..end]);
        self.ahead = end - cleared;
        Ok(())
    }

    fn step(&mut self, bytes: &[u8]) -> Step {
        let admit = |name: Option<&str>| (self.admit)(name.and_then(Name::new));
        let step = match &mut self.state {
            State::Opening { is_web } => Some(recognize(bytes, *is_web)),
            State::Tls(acceptor, had) => {
                let fresh = &bytes[mem::replace(had, bytes.len())..];
                hello(acceptor, fresh, admit)
            }
            State::Http(http::Part::Head) if self.answers.take_switch() => {
                Some(Step::Clear(0, State::Opening { is_web: false }))
            }
            State::Http(part) => part.step(bytes, |it| http::request(it, &mut self.answers, admit)),
            State::Unread => Some(Step::Clear(bytes.len(), State::Unread)),
        };
        step.unwrap_or_else(|| {
            self.refuse_unnamed();
            Step::Refuse
        })
    }

    fn refuse_unnamed(&self) -> Refused {
        (self.admit)(None);
        Refused
    }
}

fn recognize(bytes: &[u8], is_web: bool) -> Step {
    let next = match bytes {
        // Any kind of record, since a server may skip some before the hello.
        [0x14..=0x18] => return Step::Wait,
        [0x14..=0x18, 3, ..] | [0x16, 0..=0x0f, ..] => State::Tls(Box::default(), 0),
        _ if is_web => State::Http(http::Part::Head),
        _ => return http::recognize(bytes),
    };
    Step::Clear(0, next)
}

/// Goes on with a TLS `ClientHello`, which may span records. `None` if it is malformed.
fn hello(
    acceptor: &mut Acceptor,
    mut fresh: &[u8],
    admit: impl Fn(Option<&str>) -> bool,
) -> Option<Step> {
    while !fresh.is_empty() {
        acceptor.read_tls(&mut fresh).ok().filter(|&len| len > 0)?;
        if let Some(accepted) = acceptor.accept().ok()? {
            let is_admitted = admit(accepted.client_hello().server_name());
            return Some(if is_admitted { Step::Clear(0, State::Unread) } else { Step::Refuse });
        }
    }
    Some(Step::Wait)
}
