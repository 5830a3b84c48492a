//! Follows the answers of HTTP/1, to learn whether the server has agreed to leave it.
//!
//! A body may hold anything, so each answer must be found and matched with its request. Nothing is
//! refused here: once they cannot be followed, the connection stays with HTTP for good.

use std::collections::VecDeque;
use std::mem;

use httparse::{EMPTY_HEADER, Response, Status};

use super::http::{MAX_HEADERS, Part, body, only};
use super::{MAX_HELD, State, Step};

const MAX_UNANSWERED: usize = 1024;

/// What it takes to know of a request to read its answer.
#[derive(Clone, Copy)]
pub struct Asked {
    pub is_head: bool,
    pub is_tunnel: bool,
    pub is_upgrade: bool,
}

pub struct Answers {
    /// `None` once they cannot be followed.
    part: Option<Part>,
    /// The start of a part that has not all come.
    held: Vec<u8>,
    unanswered: VecDeque<Asked>,
    has_switched: bool,
}

impl Answers {
    pub fn new() -> Self {
        let (held, unanswered) = Default::default();
        Self { part: Some(Part::Head), held, unanswered, has_switched: false }
    }

    pub fn expect(&mut self, asked: Asked) {
        match self.unanswered.len() {
            ..MAX_UNANSWERED => self.unanswered.push_back(asked),
            _ => self.part = None,
        }
    }

    /// Whether the server has agreed to an upgrade or a tunnel since this was last asked.
    pub fn take_switch(&mut self) -> bool {
        mem::take(&mut self.has_switched)
    }

    pub fn follow(&mut self, chunk: &[u8]) {
        let mut joined = mem::take(&mut self.held);
        let mut bytes = chunk;
        if !joined.is_empty() {
            joined.extend(chunk);
            bytes = &joined;
        }
        while let Some(part) = self.part.filter(|_| !bytes.is_empty()) {
            match part.step(bytes, |bytes| self.head(bytes)) {
                Some(Step::Clear(len, State::Http(next))) => {
                    (bytes, self.part) = (&bytes[len..], Some(next));
                }
                Some(Step::Wait) if bytes.len() <= MAX_HELD => return self.held.extend(bytes),
                _ => self.part = None,
            }
        }
    }

    fn head(&mut self, bytes: &[u8]) -> Option<Step> {
        let asked = *self.unanswered.front()?;
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let mut answer = Response::new(&mut headers);
        let Status::Complete(len) = answer.parse(bytes).ok()? else { return Some(Step::Wait) };
        let clear = |next| Some(Step::Clear(len, State::Http(next)));
        let field = |name| only(answer.headers, name);
        match answer.code? {
            100 | 102..200 => return clear(Part::Head),
            _ => self.unanswered.pop_front(),
        };
        match answer.code? {
            101 if asked.is_upgrade => self.has_switched = true,
            200..300 if asked.is_tunnel => self.has_switched = true,
            101 => return None,
            204 | 304 => {}
            _ if asked.is_head => {}
            _ => return clear(body(field("content-length")?, field("transfer-encoding")?)?),
        }
        clear(Part::Head)
    }
}
