//! Making a file in a guest user's name.
//!
//! The file is that user's from its first instant. With a `chown` afterwards, a container that is
//! killed in between would leave a file that its own user cannot open.

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::fs::Mode;
use rustix::io::Result;

use super::resolve::Place;
use super::write::SET_ID;
use crate::{Creation, Custody};

/// An id that the host never takes. Trying to tells which one is in force.
const QUERY: u32 = u32::MAX;

impl Place {
    /// Has `make` make a file here, with the mode that it may have.
    pub(super) fn make_as<T>(
        &self,
        new: Creation,
        make: impl FnOnce(Mode) -> Result<T>,
    ) -> Result<T> {
        let mode = Mode::from_raw_mode(new.mode);
        let Some((uid, gid)) = new.owner.filter(|_| self.custody == Custody::Container) else {
            return make(mode - SET_ID);
        };
        let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
        let own = (setfsuid(uid), setfsgid(gid));
        // The host refuses ids that our user namespace lacks. The file is then ours, and must not
        // run as us.
        let is_theirs = || (setfsuid(QUERY.into()), setfsgid(QUERY.into())) == (uid, gid);
        let made = make(if mode.intersects(SET_ID) && is_theirs() { mode } else { mode - SET_ID });
        if own != (uid, gid) {
            setfsuid(own.0);
            setfsgid(own.1);
        }
        made
    }
}
