//! Why a request has failed, in the two shapes that the SDK knows.

use std::fmt::Display;

use hyper::StatusCode;
use ravelin_spec::failure::{Cause, Failure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    pub kind: Kind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Invalid,
    Unauthenticated,
    Denied,
    Missing,
    WrongMethod,
    Stalled,
    Conflict,
    /// The sandbox or the process is in the wrong state for the request.
    Unready,
    TooLarge,
    WrongType,
    Exhausted,
    HeadTooLarge,
    Internal,
    NotServed,
    Unreachable,
    /// The request has changed nothing, and may succeed later.
    Unavailable,
    Expired,
    NoSpace,
}

impl Kind {
    /// HTTP's status, and Connect's code.
    fn names(self) -> (StatusCode, &'static str) {
        match self {
            Self::Invalid => (StatusCode::BAD_REQUEST, "invalid_argument"),
            Self::Unauthenticated => (StatusCode::UNAUTHORIZED, "unauthenticated"),
            Self::Denied => (StatusCode::FORBIDDEN, "permission_denied"),
            Self::Missing => (StatusCode::NOT_FOUND, "not_found"),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "unimplemented"),
            Self::Stalled => (StatusCode::REQUEST_TIMEOUT, "deadline_exceeded"),
            Self::Conflict => (StatusCode::CONFLICT, "already_exists"),
            Self::Unready => (StatusCode::BAD_REQUEST, "failed_precondition"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "resource_exhausted"),
            Self::WrongType => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "invalid_argument"),
            Self::Exhausted => (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted"),
            Self::HeadTooLarge => (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "invalid_argument"),
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
            Self::NotServed => (StatusCode::NOT_IMPLEMENTED, "unimplemented"),
            Self::Unreachable => (StatusCode::BAD_GATEWAY, "unavailable"),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Self::Expired => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
            Self::NoSpace => (StatusCode::INSUFFICIENT_STORAGE, "resource_exhausted"),
        }
    }

    /// A client or a Sentry may have supplied much of `message`, so it is cut short.
    pub fn because(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string().chars().take(2048).collect() }
    }

    pub fn fail<T>(self, message: impl Display) -> Result<T> {
        Err(self.because(message))
    }
}

impl Error {
    /// The SDK looks for the words "was not found".
    pub fn gone(id: &str, why: &str) -> Self {
        Kind::Unreachable.because(format!("sandbox {id:.64} was not found: {why}"))
    }

    pub fn unknown_sandbox(id: &str) -> Self {
        Self::gone(id, "it has ended, or never was")
    }

    /// As the routes that manage sandboxes give it, for which a sandbox that has ended is missing.
    pub fn for_api(self) -> Self {
        if self.kind == Kind::Unreachable { Self { kind: Kind::Missing, ..self } } else { self }
    }

    pub fn closing() -> Self {
        Kind::Unavailable.because("the server is shutting down")
    }

    pub fn status(&self) -> StatusCode {
        self.kind.names().0
    }

    pub fn for_rest(&self) -> Value {
        json!({ "code": self.status().as_u16(), "message": self.message })
    }

    pub fn for_rpc(&self) -> Value {
        json!({ "code": self.kind.names().1, "message": self.message })
    }
}

impl From<Failure> for Error {
    fn from(Failure { cause, message, .. }: Failure) -> Self {
        let kind = match cause {
            Cause::Invalid => Kind::Invalid,
            Cause::UnknownUser => Kind::Unauthenticated,
            Cause::Denied => Kind::Denied,
            Cause::Missing => Kind::Missing,
            Cause::Exists => Kind::Conflict,
            Cause::NoSpace => Kind::NoSpace,
            Cause::Exhausted => Kind::Exhausted,
            Cause::Ended => Kind::Unreachable,
            Cause::Other => Kind::Internal,
        };
        kind.because(message)
    }
}

/// A task fails only if the server is ending.
impl From<tokio::task::JoinError> for Error {
    fn from(_: tokio::task::JoinError) -> Self {
        Self::closing()
    }
}

/// For what the host refuses the server itself, such as one more descriptor.
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EMFILE) => Kind::Exhausted.because(
                "the server has no descriptor left; end some sandboxes, or raise its `ulimit -Hn`",
            ),
            _ => Kind::Internal.because(format!("the server's host has refused it: {error}")),
        }
    }
}
