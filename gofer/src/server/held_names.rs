//! The stored name of a file that is [held back](super::hold): `.NAME.ravelin-held`, next to the
//! host's file.
//!
//! The guest sees that file as `NAME`, in this sandbox and in later ones, until the host changes
//! its own `NAME`. The guest can neither see nor create a name of the stored form.

use std::borrow::Cow;

use rustix::fs::{self, AtFlags};
use rustix::io::Result;

use super::resolve::Located;

const SUFFIX: &[u8] = b".ravelin-held";

/// The stored name for `name`. The dot hides it from a shell's `*`, and the suffix from a program's
/// `*.json`.
pub fn of(name: &[u8]) -> Vec<u8> {
    [b".", name, SUFFIX].concat()
}

/// The name that the guest sees for `stored`, if `stored` is the name of a held file.
pub fn shown(stored: &[u8]) -> Option<&[u8]> {
    stored.strip_suffix(SUFFIX)?.strip_prefix(b".").filter(|name| !name.is_empty())
}

/// Whether an entry has a held version.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Held {
    No,
    /// It has one, but the guest sees the host's file.
    Unseen,
    Seen,
}

impl Held {
    /// The host's name for the entry that the guest calls `name`.
    pub fn stored_name(self, name: &[u8]) -> Cow<'_, [u8]> {
        if self == Self::Seen { of(name).into() } else { name.into() }
    }
}

impl Located {
    pub fn held(&self, name: &[u8]) -> Held {
        let find = || Some((self.place.join(name).ok()?, self.stat_entry(&of(name)).ok()?));
        let Some((path, held)) = self.place.holds_back().then(find).flatten() else {
            return Held::No;
        };
        let is_outdated = self.stat_entry(name).is_ok_and(|own| own.ctime > held.ctime);
        let is_unfit = held.is_directory() || shown(name).is_some();
        let is_seen = !is_outdated && !is_unfit && !self.place.guards.freezes(&path, &held);
        if is_seen { Held::Seen } else { Held::Unseen }
    }

    /// The host's name for the entry that the guest calls `name`.
    pub fn stored_name<'a>(&self, name: &'a [u8]) -> Cow<'a, [u8]> {
        self.held(name).stored_name(name)
    }

    /// Calls `take` with the stored name of the entry that the guest sees as `name`, to remove or
    /// move it. Then removes the other version, which would otherwise become visible.
    pub fn take_entry(
        &self,
        name: &[u8],
        held: Held,
        take: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<()> {
        take(&held.stored_name(name))?;
        match held {
            Held::No => {}
            Held::Unseen => self.drop_held(name),
            Held::Seen => _ = fs::unlinkat(&self.fd, name, AtFlags::empty()),
        }
        Ok(())
    }

    /// Removes the held version of `name`, if there is one.
    pub fn drop_held(&self, name: &[u8]) {
        if self.place.holds_back() {
            let _ = fs::unlinkat(&self.fd, of(name), AtFlags::empty());
        }
    }
}
