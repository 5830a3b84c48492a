//! Ravelin's use of the host: child processes, their fences, control groups, signals, terminals and
//! the log. Nothing here knows how a sandbox is put together.

pub mod cgroup;
mod cleanup;
pub mod confine;
pub mod log;
mod oom_score;
mod orphans;
mod process;
pub mod signals;
mod sockets;
mod streams;
mod terminal;
mod tree;

pub use self::oom_score::OomScore;
pub use self::orphans::Orphans;
pub use self::process::{
    Child, abort_on_panic, close_all_but, exit, is_in_session, raise_descriptor_limit,
    release_free_memory, wipe_environment,
};
pub use self::sockets::{channel, socket_pair};
pub use self::streams::{
    let_go_of_all_streams, let_go_of_streams, open_missing_streams, own_streams,
};
pub use self::terminal::{Terminal, open_pty};
pub use self::tree::remove_tree;
