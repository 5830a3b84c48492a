//! Numbers that name things inside a sandbox, kept apart by type.

use std::fmt;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($raw:ty);)*) => {$(
        layouts! {
            $(#[$doc])*
            #[derive(Default, PartialOrd, Ord, Hash)]
            pub struct $name(pub $raw);
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

ids! {
    /// A guest's file descriptor.
    Fd(i32);
    /// A guest thread.
    Tid(i32);
    /// A guest user.
    Uid(u32);
    /// A guest group.
    Gid(u32);
}

/// A process, process group or session. Each is named after the thread that founded it.
pub type Pid = Tid;

impl Fd {
    pub const CWD: Self = Self(crate::raw::AT_FDCWD);
}

impl Uid {
    pub const ROOT: Self = Self(0);
}

impl Gid {
    pub const ROOT: Self = Self(0);
}
