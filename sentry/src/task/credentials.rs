//! Who a task is, and what it may do: credentials(7) and capabilities(7).

use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, Gid, Result, Uid};

/// The four user ids of a task, or its four group ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ids<T> {
    pub real: T,
    pub effective: T,
    pub saved: T,
    /// The one that file permissions are checked against.
    pub fs: T,
}

#[derive(Clone, Debug)]
pub struct Credentials {
    pub uid: Ids<Uid>,
    pub gid: Ids<Gid>,
    /// Supplementary groups, sorted.
    pub groups: Vec<Gid>,
    pub effective: Caps,
    pub permitted: Caps,
    pub inheritable: Caps,
    pub bounding: Caps,
    pub ambient: Caps,
    /// Whether permitted capabilities survive giving up root.
    pub keep_caps: bool,
    pub no_new_privs: bool,
}

impl Credentials {
    pub fn new(uid: Uid, gid: Gid) -> Self {
        let caps = if uid == Uid::ROOT { Caps::all() } else { Caps::empty() };
        Self {
            uid: Ids::all(uid),
            gid: Ids::all(gid),
            groups: Vec::new(),
            effective: caps,
            permitted: caps,
            inheritable: Caps::empty(),
            bounding: Caps::all(),
            ambient: Caps::empty(),
            keep_caps: false,
            no_new_privs: false,
        }
    }

    pub fn has(&self, caps: Caps) -> bool {
        self.effective.contains(caps)
    }

    pub fn require(&self, caps: Caps) -> Result<()> {
        if self.has(caps) { Ok(()) } else { Err(Errno::EPERM) }
    }

    /// Whether file permissions count this task as a member of `gid`.
    pub fn in_group(&self, gid: Gid) -> bool {
        self.gid.fs == gid || self.groups.binary_search(&gid).is_ok()
    }

    /// Whether this may look inside a task of `other`, as through its `/proc` entries.
    pub fn may_inspect(&self, other: &Self) -> bool {
        let same = other.uid.all_are(self.uid.fs) && other.gid.all_are(self.gid.fs);
        self.has(Caps::SYS_PTRACE) || (same && self.permitted.contains(other.permitted))
    }
}

impl<T: Copy + PartialEq> Ids<T> {
    fn all(id: T) -> Self {
        Self { real: id, effective: id, saved: id, fs: id }
    }

    pub(super) fn all_are(&self, id: T) -> bool {
        [self.real, self.effective, self.saved] == [id; 3]
    }
}
