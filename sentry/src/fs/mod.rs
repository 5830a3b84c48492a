//! The file systems that store files: [`tmpfs()`], the [`host()`]'s, an [`image()`]'s, and an
//! [`overlay()`] of a tmpfs on one of those two. Each of these functions returns the root of a new one, for
//! [`mount_at_boot`](crate::vfs::mount_at_boot). A guest can also mount the other `TYPES`.

pub(crate) mod fuse;
mod host;
pub(crate) mod host_io;
mod image;
mod inode_table;
mod overlay;
pub(crate) mod overlayfs;
mod tmpfs;
mod types;

pub(crate) use host::{Host, grant_of_root};
pub use host::{host, in_one_epoch, is_host, volume};
pub use image::image;
pub use overlay::{changed_links, empty_overlay, kept, overlay, upper_names};
pub use tmpfs::{memfd, tmpfs, tmpfs_of, tmpfs_with};
pub(crate) use types::TYPES;

pub use crate::vfs::mount::Options;
pub(crate) use host::{KnownDirectories, Node as HostNode, OpenFile as HostOpenFile};
pub(crate) use image::Node as ImageNode;
pub(crate) use overlay::{Node as OverlayNode, OpenFile as OverlayOpenFile};
pub(crate) use tmpfs::{Node as TmpfsNode, OpenFile as TmpfsOpenFile, writable_despite_seals};
