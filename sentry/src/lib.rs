//! Ravelin's kernel: tasks, signals, memory, files, sockets, terminals and time.
//!
//! One host thread serves each guest thread, and owns its [`CurrentTask`]. All other state is plain
//! data that hangs from the [`Kernel`]: there are no globals, and no closures are stored. No guest
//! input may panic this crate or make it allocate without bound. [`sync`] has the lock order.
#![forbid(unsafe_code)]
// To see that the `Kernel` is `Sync`, the compiler follows every type that hangs from it.
#![recursion_limit = "256"]

#[macro_use]
pub mod tunables;

pub mod aio;
mod bpf;
pub mod cgroup;
pub mod dev;
pub mod event;
pub mod freezer;
pub mod fs;
pub mod futex;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod ipc;
mod kernel;
pub mod keys;
pub mod landlock;
pub mod limits;
pub mod load;
pub mod loader;
pub mod mm;
pub mod namespace;
pub mod net;
mod pause;
pub mod pipe;
pub mod pod;
pub mod procfs;
pub mod seccomp;
mod server_wait;
pub mod signal;
pub mod snapshot;
pub mod statistics;
pub mod sync;
pub mod task;
pub mod time;
pub mod trace;
pub mod tty;
pub mod uring;
pub mod user;
pub mod vfs;
pub mod wait;

pub use kernel::{Kernel, KernelConfig, Machine, SyscallHandler};
pub use limits::GroupLimits;
pub use task::CurrentTask;
