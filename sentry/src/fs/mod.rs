//! The file systems that store files: [`tmpfs`], the [`host`]'s, and an [`overlay`] of the one on
//! the other. Each of these functions returns the root of a new one, for
//! [`mount_at_boot`](crate::vfs::mount_at_boot).

mod host;
pub(crate) mod host_io;
mod inode_table;
mod kinds;
mod tmpfs;

pub(crate) use host::Host;
pub use host::{host, volume};
pub use kinds::{KINDS, Kind, Options};
pub use tmpfs::{kept, memfd, overlay, tmpfs, tmpfs_with};
