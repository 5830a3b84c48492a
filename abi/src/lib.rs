//! Linux's numbers, flags and struct layouts, as a guest sees them.
//!
//! Nothing here does any work. Numbers come from [`linux_raw_sys`]; structs are declared here so
//! that [`zerocopy`] can prove that any bytes are a valid value and that none has hidden padding.
#![forbid(unsafe_code)]

/// Declares `#[repr(C)]` structs that can be copied to and from guest memory.
#[macro_export]
macro_rules! layouts {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout)]
        #[repr(C)]
        $item
    )*};
}

/// Declares sets of 32 flags.
macro_rules! flags {
    ($($(#[$doc:meta])* $name:ident { $($flag:ident = $value:expr,)* })*) => {
        bitflags::bitflags! {$(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $name: u32 { $(const $flag = $value;)* }
        )*}
    };
}

mod addr;
pub mod aio;
pub mod arch;
pub mod bpf;
mod errno;
pub mod fs;
pub mod fuse;
mod ids;
pub mod ipc;
pub mod landlock;
pub mod memory;
pub mod mount;
pub mod netlink;
pub mod perf;
pub mod poll;
pub mod process;
pub mod signal;
pub mod socket;
pub mod time;
pub mod trace;
pub mod tty;
pub mod uring;

pub use addr::{GuestAddr, GuestRange, PAGE_SIZE};
pub use errno::{Errno, Result};
pub use ids::{Fd, Gid, Pid, Tid, Uid};
pub use linux_raw_sys::{auxvec, elf_uapi as elf, general as raw, ioctl, net, prctl, ptrace};

/// A value that is nothing but its bytes.
pub trait Plain: zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable {}

impl<T: zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable> Plain for T {}
