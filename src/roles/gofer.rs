//! The gofers' processes.

use std::os::fd::{AsFd, OwnedFd};

use ravelin_gofer::net::{self, Broker, HostNames, Notices};
use ravelin_gofer::{Policy, Server};

use crate::failure::Attempt;
use crate::{confine, launch};

/// Serves the Sentry until it hangs up, and gives the exit status.
pub fn run(policy: &Policy, socket: OwnedFd) -> u8 {
    let _ = rustix::thread::set_name(c"ravelin-gofer");
    launch::wipe_environment();
    let mut server = Server::new(policy);
    confine::gofer(policy)
        .and_then(|()| server.serve(socket.as_fd()).to("serve the Sentry"))
        .map_or_else(crate::report, |()| 0)
}

/// The same for the network gofer.
pub fn run_network(policy: &net::Policy, socket: OwnedFd) -> u8 {
    let _ = rustix::thread::set_name(c"ravelin-network");
    launch::wipe_environment();
    let broker = Broker::new(policy.clone(), HostNames::read(), Notices::on_standard_error());
    confine::network_gofer()
        .and_then(|()| broker.serve(socket.as_fd()).to("serve the Sentry"))
        .map_or_else(crate::report, |()| 0)
}
