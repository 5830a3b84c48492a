//! The commands of the OCI runtime. They have runc's flags and exit statuses.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use clap::{Args, Subcommand, ValueEnum};
use ravelin_oci::checkpoint::{CheckpointOptions, checkpoint};
use ravelin_oci::create::{CreateOptions, RunOptions};
use ravelin_oci::exec::ExecOptions;
use ravelin_oci::inspect::Format;
use ravelin_oci::resources::UpdateOptions;
use ravelin_oci::restore::{RestoreOptions, restore};
use ravelin_oci::{Runtime, Store, create, describe, exec, inspect, lifecycle, resources};
use ravelin_spec::Isolation;
use ravelin_spec::failure::{Failure, Result};

#[derive(Args)]
#[command(next_help_heading = "Containers")]
pub struct RuntimeOptions {
    /// Keep the state of containers in DIR [default: /run/ravelin, or for an ordinary user
    /// $XDG_RUNTIME_DIR/ravelin]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,

    /// Have systemd make cgroups; linux.cgroupsPath is then SLICE:PREFIX:NAME
    #[arg(long)]
    systemd_cgroup: bool,

    /// Whether a container with no limits may do without a cgroup
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    rootless: Rootless,

    /// Engines pass this to every runtime.
    #[arg(long, hide = true)]
    criu: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Rootless {
    True,
    False,
    /// Unless the caller is the host's root
    Auto,
}

#[derive(Subcommand)]
pub enum RuntimeCommand {
    /// Set a container up from an OCI bundle, ready to be started
    Create(CreateOptions),
    /// Run the program of a container that has been created
    Start { id: String },
    /// Create a container, start it, and delete it when it ends
    Run(RunOptions),
    /// Run one more process in a container
    Exec(Box<ExecOptions>),
    /// Print a container's state as JSON
    State { id: String },
    /// Send a signal to a container's first process
    Kill {
        /// Send it to all of its processes
        #[arg(long, short)]
        all: bool,
        id: String,
        #[arg(default_value = "TERM", value_parser = lifecycle::parse_signal)]
        signal: i32,
    },
    /// Remove a container that has stopped
    Delete {
        /// Kill it if it runs, and succeed if it does not exist
        #[arg(long, short)]
        force: bool,
        id: String,
    },
    /// List containers
    List {
        #[arg(long, short, default_value = "table")]
        format: Format,
        /// Print only ids
        #[arg(long, short)]
        quiet: bool,
    },
    /// List the host processes of a container
    Ps {
        #[arg(long, short, default_value = "table")]
        format: Format,
        id: String,
        /// For ps(1) [default: -ef]
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// Freeze all processes of a container
    Pause { id: String },
    /// Let a paused container go on
    Resume { id: String },
    /// Save a container's processes and memory, and delete it
    Checkpoint(Box<CheckpointOptions>),
    /// Run a container whose processes go on from a checkpoint
    Restore(Box<RestoreOptions>),
    /// Change a container's limits
    Update(Box<UpdateOptions>),
    /// Print a container's statistics, and when it runs out of memory
    Events {
        /// Print statistics once
        #[arg(long)]
        stats: bool,
        /// How often to print them otherwise
        #[arg(long, default_value = "5s", value_parser = ravelin_spec::quantity::time)]
        interval: Duration,
        id: String,
    },
    /// Write a config.json to start a bundle from
    Spec {
        /// The folder for it
        #[arg(long, short, value_name = "DIR", default_value = ".")]
        bundle: PathBuf,
        /// Make it one that an ordinary user can run
        #[arg(long)]
        rootless: bool,
    },
    /// Print what of the runtime specification is supported, as JSON
    Features,
}

impl RuntimeOptions {
    pub fn into_runtime(self, isolation: Isolation) -> Runtime {
        let has_all_ids = || {
            fs::read_to_string("/proc/self/uid_map").map_or(true, |map| map.contains("4294967295"))
        };
        let is_hosts_root = rustix::process::geteuid().is_root() && has_all_ids();
        let own =
            env::var_os("XDG_RUNTIME_DIR").filter(|folder| !is_hosts_root && !folder.is_empty());
        let root =
            self.root.unwrap_or_else(|| Path::new(&own.unwrap_or("/run".into())).join("ravelin"));
        let is_rootless =
            self.rootless == Rootless::True || (self.rootless == Rootless::Auto && !is_hosts_root);
        Runtime { store: Store(root), isolation, uses_systemd: self.systemd_cgroup, is_rootless }
    }
}

impl RuntimeCommand {
    /// The descriptors that the command passes on. Call this before anything is opened.
    pub fn take_preserved(&self) -> Result<Vec<OwnedFd>> {
        match self {
            Self::Create(options) | Self::Run(RunOptions { create: options, .. }) => {
                options.job.take_activated_and_preserved()
            }
            Self::Restore(options) => options.run.create.job.take_activated_and_preserved(),
            Self::Exec(options) => options.job.take_preserved(),
            _ => Ok(Vec::new()),
        }
    }

    pub fn run(&self, runtime: &Runtime, files: Vec<OwnedFd>) -> Result<u8> {
        match self {
            Self::Create(options) => create::create(runtime, options, files),
            Self::Start { id } => lifecycle::start(runtime, id),
            Self::Run(options) => create::run(runtime, options, files),
            Self::Exec(options) => exec::exec(runtime, options, files),
            Self::State { id } => inspect::state(runtime, id),
            Self::Kill { all, id, signal } => lifecycle::kill(runtime, id, *signal, *all),
            Self::Delete { force, id } => lifecycle::delete(runtime, id, *force),
            Self::List { format, quiet } => inspect::list(runtime, *format, *quiet),
            Self::Ps { format, id, options } => inspect::ps(runtime, id, *format, options),
            Self::Pause { id } => lifecycle::pause(runtime, id),
            Self::Resume { id } => lifecycle::resume(runtime, id),
            Self::Checkpoint(options) => checkpoint(runtime, options),
            Self::Restore(options) => restore(runtime, options, files),
            Self::Update(options) => resources::update(runtime, options),
            Self::Events { stats, interval, id } => {
                resources::events(runtime, id, (!stats).then_some(*interval))
            }
            Self::Spec { bundle, rootless } => describe::spec(bundle, *rootless),
            Self::Features => describe::features(),
        }
    }

    /// Logs a failure, which is where engines look for it, and gives it runc's status.
    pub fn failed(is_exec: bool, failure: Failure) -> Failure {
        tracing::error!("{}", failure.message);
        Failure { status: if is_exec { 255 } else { 1 }, ..failure }
    }
}
