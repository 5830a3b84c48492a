//! The file gofer, and the helper that it needs on hosts that have Landlock 1.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use ravelin_gofer::{Policy, RenameHelper, Rights, Server};
use ravelin_host::{Child, confine, socket_pair};
use ravelin_spec::failure::{Attempt, Result};

/// The gofer serves the Sentry on `socket` until the Sentry hangs up.
pub fn start(policy: &Policy, socket: OwnedFd, rename_helper: Option<OwnedFd>) -> Result<Child> {
    let keep = Vec::from_iter(rename_helper.iter().chain([&socket]).map(AsRawFd::as_raw_fd));
    let serve = |_| {
        let mut server = Server::new(policy);
        server.use_rename_helper(rename_helper);
        confine::gofer(policy)?;
        server.serve(socket.as_fd()).to("serve the Sentry")
    };
    Child::spawn(c"ravelin-gofer", &[], keep, serve).to("start the gofer")
}

/// Gives the helper and the gofer's socket to it, if one is needed.
pub fn start_rename_helper(policy: &Policy) -> Result<Option<(Child, OwnedFd)>> {
    let writes = policy.grants.iter().any(|grant| grant.rights == Rights::Write);
    if !writes || !confine::landlock::version().is_ok_and(|version| version == 1) {
        return Ok(None);
    }
    let (gofer, served) = socket_pair()?;
    let serve = |_| {
        let helper = RenameHelper::new(policy);
        confine::rename_helper()?;
        helper.serve(served.as_fd()).to("serve the gofer")
    };
    let helper = Child::spawn(c"ravelin-rename", &[], [served.as_raw_fd()], serve);
    Ok(Some((helper.to("start the rename helper")?, gofer)))
}
