//! Threads, processes, process groups and sessions.
//!
//! | Type | Is |
//! | --- | --- |
//! | [`CurrentTask`] | A guest thread, as the host thread that serves it sees it |
//! | [`Task`] | What other threads may see of it |
//! | [`Process`] | What its threads share, and what is left for the parent to wait for |
//! | [`Tasks`] | All of them, and who is whose parent, under one lock |
//!
//! Process 1 has no thread. It adopts orphans and reaps them, so the command is an ordinary process.

mod access;
mod boot;
mod clone;
mod core_dump;
mod credentials;
mod current;
mod deferred_requests;
mod directory_loan;
mod exec;
mod exit;
mod finishing;
mod group;
mod identity;
mod io_counts;
mod job;
mod kernel_task;
mod limits;
mod perf;
mod pidfd;
mod process;
mod program_rights;
mod reap;
mod rest;
mod restore;
mod run;
mod scheduling;
mod shortcuts;
mod thread;
mod tree;
mod unshare;
mod usage;
mod workers;

pub use clone::CloneRequest;
pub use core_dump::CoreFilter;
pub use credentials::{Credentials, Ids};
pub use current::{CurrentTask, Restart};
pub(crate) use exit::RemovedProcesses;
pub use group::{ProcessGroup, Session};
pub use identity::IdChange;
pub use io_counts::IoCounts;
pub use job::{Init, Job, Progress, SavedJob, StartError};
pub use perf::PerfEvent;
pub use pidfd::PidFd;
pub use process::{ExitStatus, Process};
pub(crate) use program_rights::ProgramRights;
pub use reap::{ChildEvent, ChildReport};
pub use rest::CallProgress;
pub(crate) use rest::{Place, SavedThread};
pub(crate) use restore::start_threads;
pub use scheduling::Scheduling;
pub use thread::{State, Task};
pub(crate) use tree::Tree;
pub use tree::{Selector, Tasks};
pub use usage::Usage;
pub(crate) use workers::Workers;
