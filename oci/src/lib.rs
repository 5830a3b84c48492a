//! The OCI runtime.
//!
//! A container is a sandbox whose launcher, the *supervisor*, outlives the command that made it.
//! That process is the one in the pid file: it is in the container's cgroup and namespaces, and it
//! exits with the workload's status. Each later command finds it through the store of containers,
//! and reaches the sandbox's control socket through it.

pub mod bundle;
mod cgroup;
pub mod checkpoint;
pub mod create;
pub mod describe;
pub mod exec;
mod hooks;
mod image;
pub mod inspect;
pub mod install;
mod isolate;
pub mod job;
pub mod lifecycle;
mod mount_points;
mod notify;
mod pod;
mod process;
pub mod resources;
pub mod restore;
mod runtime;
mod store;
mod supervisor;
mod view;

pub use self::runtime::Runtime;
pub use self::store::Store;
