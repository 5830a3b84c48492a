//! A client's socket, as hyper gets it. It adds three things that hyper lacks: it tells an idle
//! client from a slow one, gives a body to the refusal of a malformed head, and closes so that a
//! client that is still sending gets its answer.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{Sleep, sleep};

use crate::error::Kind;
use crate::server::Server;

/// How long the rest of a refused request is discarded. Closing with unread data would send a reset.
const LINGER_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// A request's head is due, or on its way.
    Heading,
    Serving,
    /// The end of the response is still in hyper's buffer.
    Finishing,
    Idle,
    Upgraded,
}

/// A TCP connection, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Socket {
    stream: Box<dyn Stream>,
    pub stage: watch::Sender<Stage>,
    lingering: Option<Pin<Box<Sleep>>>,
    server: Arc<Server>,
    _permit: OwnedSemaphorePermit,
}

impl Socket {
    pub fn new(
        stream: Box<dyn Stream>,
        server: Arc<Server>,
        _permit: OwnedSemaphorePermit,
    ) -> Self {
        server.metrics.connections.fetch_add(1, Ordering::Relaxed);
        Self { stream, stage: watch::Sender::new(Stage::Heading), lingering: None, server, _permit }
    }

    fn advance(&self, from: Stage, to: Stage) {
        self.stage.send_if_modified(|stage| (*stage == from).then(|| *stage = to).is_some());
    }

    /// Answers in place of `response`, which hyper has made itself and which has only a status.
    fn refuse_head(&mut self, context: &mut Context, response: &[u8]) {
        let error = match response.get(9..12) {
            Some(b"414" | b"431") => Kind::HeadTooLarge.because("the request's head is too large"),
            _ => Kind::Invalid.because("the request is not well-formed HTTP/1"),
        };
        let (status, body) = (error.status(), error.for_rest().to_string());
        self.server.metrics.count_response(status);
        let head = format!(
            "HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {}\r\nconnection: close",
            body.len()
        );
        let _ = Pin::new(&mut self.stream)
            .poll_write(context, format!("{head}\r\n\r\n{body}").as_bytes());
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.server.metrics.connections.fetch_sub(1, Ordering::Relaxed);
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        self.advance(Stage::Idle, Stage::Heading);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if *self.stage.borrow() == Stage::Heading {
            self.refuse_head(context, bytes);
            return Poll::Ready(Ok(bytes.len()));
        }
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_flush(context))?;
        self.advance(Stage::Finishing, Stage::Idle);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let Self { stream, stage, lingering, .. } = &mut *self;
        if lingering.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(context))?;
        }
        let lingering = lingering.get_or_insert_with(|| Box::pin(sleep(LINGER_TIME)));
        let mut waste = [0; 16 << 10];
        while *stage.borrow() != Stage::Upgraded && lingering.as_mut().poll(context).is_pending() {
            let mut waste = ReadBuf::new(&mut waste);
            ready!(Pin::new(&mut *stream).poll_read(context, &mut waste))?;
            if waste.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}
