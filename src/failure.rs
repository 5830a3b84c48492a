//! Failures that end the program, each with one line for the user and an exit status.

use std::fmt::Display;
use std::io;

use ravelin_abi::Errno;
use ravelin_sentry::task::StartError;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub status: u8,
    pub message: String,
}

impl Failure {
    pub const TIMED_OUT: u8 = 124;
    /// The status for Ravelin's own failures, as opposed to the command's.
    pub const OURS: u8 = 125;
    pub const CANNOT_RUN: u8 = 126;
    pub const NOT_FOUND: u8 = 127;

    pub fn new(message: impl Display) -> Self {
        Self { status: Self::OURS, message: message.to_string() }
    }

    /// So that it fits in a message.
    pub fn shortened(self) -> Self {
        Self { message: self.message.chars().take(2048).collect(), ..self }
    }
}

impl From<StartError> for Failure {
    fn from(error: StartError) -> Self {
        let status = match error {
            StartError::Setup(_) => Self::OURS,
            StartError::CannotRun(_) => Self::CANNOT_RUN,
            StartError::NotFound(_) => Self::NOT_FOUND,
        };
        Self { status, message: error.to_string() }
    }
}

pub trait Attempt<T> {
    /// Words an error as "cannot ACTION: CAUSE".
    fn to(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Attempt<T> for Result<T, E> {
    fn to(self, action: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let cause = match error.raw_os_error() {
                Some(number) => Errno::from_raw(number).to_string(),
                None => error.to_string(),
            };
            Failure::new(format_args!("cannot {action}: {cause}"))
        })
    }
}
