//! Connections between the processes of a sandbox.

use std::os::fd::OwnedFd;

use ravelin_spec::failure::{Attempt, Result};
use ravelin_wire::Channel;

/// [`ravelin_wire::socket_pair`], with a failure for people.
pub fn socket_pair() -> Result<(OwnedFd, OwnedFd)> {
    ravelin_wire::socket_pair().to("make a socket pair")
}

/// The two ends of a typed connection.
pub fn channel<Out, In>() -> Result<(Channel<Out, In>, Channel<In, Out>)> {
    socket_pair().map(|(ours, theirs)| (ours.into(), theirs.into()))
}
