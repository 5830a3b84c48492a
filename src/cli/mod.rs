//! The command line. Scripts rely on its names, so they never change.

mod advice;
mod help;
mod image;
mod manual;
mod mcp;
mod review;
mod run_options;
mod runtime;
mod support;

use std::env;
use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use ravelin_agent::AgentCommand;
use ravelin_changes::apply::{ApplyOptions, apply};
use ravelin_changes::diff::{DiffOptions, diff};
use ravelin_changes::undo::undo;
use ravelin_host::log::LogOptions;
use ravelin_lasting::{SandboxCommand, SnapshotCommand, changes_of, fork, rollback};
use ravelin_oci::install::{InstallOptions, install};
use ravelin_spec::failure::{Failure, Result};
use ravelin_spec::{Isolation, print};

use self::image::AnyImageCommand;
use self::mcp::McpOptions;
use self::review::{Review, edit};
use self::run_options::DoOptions;
use self::runtime::{RuntimeCommand, RuntimeOptions};

/// Runs Linux programs on a kernel of their own, in user space.
#[derive(Parser)]
#[command(name = "ravelin", version)]
pub struct Cli<Commands: Subcommand = Command> {
    #[command(subcommand)]
    pub command: Commands,

    #[command(flatten)]
    pub isolation: Isolation,

    #[command(flatten)]
    pub runtime: RuntimeOptions,

    #[command(flatten)]
    log: LogOptions,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run one command in a new sandbox, or with --name in one that lasts
    ///
    /// The host's system folders and the current folder are visible, copy-on-write: the command may
    /// write anywhere, and the host does not change. Nothing else of the host is visible.
    Do(Box<DoOptions>),
    /// Show what a lasting sandbox has changed, or what `ravelin do --changes` has kept
    Diff(Review<DiffOptions>),
    /// Write kept changes to the host, unless it has changed the same files meanwhile
    Apply(Review<ApplyOptions>),
    /// Put a lasting sandbox's files back as they were before the last command that changed any
    Undo { name: OsString },
    /// List, stop and remove lasting sandboxes, copy their files, and read their logs
    #[command(subcommand)]
    Sandbox(SandboxCommand),
    /// Save lasting sandboxes with their processes, and list, remove, export and import the snapshots
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Make live copies of a lasting sandbox
    Fork {
        /// The sandbox to copy
        name: OsString,
        /// The name of each copy
        #[arg(required = true)]
        new: Vec<OsString>,
    },
    /// Return a lasting sandbox's memory, processes and files to a snapshot
    Rollback {
        /// The sandbox
        name: OsString,
        /// A name from `ravelin snapshot list`
        snapshot: OsString,
    },
    /// Get, build, list and remove the OCI images that `ravelin do --image` runs
    #[command(subcommand)]
    Image(AnyImageCommand),
    /// Send a coding agent's shell commands through Ravelin, or run the whole agent inside
    #[command(subcommand)]
    Agent(AgentCommand),
    #[command(flatten)]
    Runtime(RuntimeCommand),
    /// Serve sandboxes over HTTP, to E2B's SDK
    ///
    /// Clients need the key in RAVELIN_API_KEY. If that is not set, one is made and printed.
    Serve(ravelin_serve::Options),
    /// Give an agent a lasting sandbox of this project, as an MCP server on standard input and output
    ///
    /// The options are those of `ravelin do --name`, and the model cannot change them. Review its work
    /// with `ravelin diff --name` and `ravelin apply --name`.
    Mcp(Box<McpOptions>),
    /// Register the runtime with Docker or containerd, and print the settings for Podman
    Install(InstallOptions),
    /// Try each platform and fence, and say what this host can give and how to get more
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List Linux's syscalls, and how much of each works
    Syscalls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

/// Describing all other commands to the parser would add to the start of every sandbox.
#[derive(Subcommand)]
enum OnlyDo {
    Do(Box<DoOptions>),
}

/// Help and errors come from the whole parser, arranged for people.
fn parse() -> clap::error::Result<Cli> {
    let is_do = env::args_os().nth(1).is_some_and(|first| first == "do");
    match is_do.then(Cli::try_parse) {
        Some(Ok(Cli { command: OnlyDo::Do(options), isolation, runtime, log })) => {
            Ok(Cli { command: Command::Do(options), isolation, runtime, log })
        }
        _ => Cli::try_parse().or_else(|_| {
            let matches = help::arrange(<Cli>::command()).try_get_matches()?;
            Cli::from_arg_matches(&matches)
        }),
    }
}

/// Does what the command line says, and gives the exit status.
pub fn run() -> Result<u8> {
    if let Some(failure) = help::run_meant_as_do() {
        return Err(RuntimeCommand::failed(false, failure));
    }
    if env::args_os().nth(1).is_some_and(|first| first == manual::FLAG) {
        let folder = env::args_os().nth(2).ok_or(Failure::new("name a folder for the pages"))?;
        return manual::write(help::arrange(<Cli>::command()), folder.as_ref()).map(|()| 0);
    }
    let cli = match parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error),
    };
    let files = match &cli.command {
        Command::Runtime(command) => command.take_preserved(),
        _ => Ok(Vec::new()),
    };
    cli.log.start()?;
    // `do` first notes what its caller ignores, for the command to inherit.
    let runs_command = match &cli.command {
        Command::Agent(command) => command.runs_command(),
        command => matches!(command, Command::Do(_)),
    };
    if !runs_command {
        ravelin_host::signals::Signals::keep_children_waitable();
        // A server would never hear the signal that is to end it.
        let _ = ravelin_host::signals::unblock_all();
    }
    match cli.command {
        Command::Do(options) => options.run(cli.isolation),
        Command::Diff(it) => diff(&it.subject()?, &it.options),
        Command::Apply(it) => edit(&it.subject()?, |subject| apply(subject, &it.options)),
        Command::Undo { name } => edit(&changes_of(&name, Vec::new())?, undo),
        Command::Sandbox(command) => command.run(),
        Command::Snapshot(command) => command.run(),
        Command::Image(command) => command.run(cli.isolation),
        Command::Agent(command) => command.run(cli.isolation),
        Command::Fork { name, new } => fork(&name, &new),
        Command::Rollback { name, snapshot } => rollback(&name, &snapshot),
        Command::Runtime(command) => {
            let runtime = cli.runtime.into_runtime(cli.isolation);
            let is_exec = matches!(command, RuntimeCommand::Exec(_));
            let result = files.and_then(|files| command.run(&runtime, files));
            result.map_err(|it| {
                RuntimeCommand::failed(is_exec, advice::for_missing_container(&command, it))
            })
        }
        Command::Serve(options) => ravelin_serve::run(options, cli.isolation),
        Command::Mcp(options) => options.run(cli.isolation),
        Command::Install(options) => install(&cli.runtime.into_runtime(cli.isolation), &options),
        Command::Doctor { json } => crate::doctor::run(json),
        Command::Syscalls { json: false } => print(support::table().as_bytes()),
        Command::Syscalls { json: true } => print(support::json().as_bytes()),
        Command::Completions { shell } => {
            let (mut parser, mut script) = (help::arrange(<Cli>::command()), Vec::new());
            clap_complete::generate(shell, &mut parser, "ravelin", &mut script);
            print(&script)
        }
    }
}

/// Prints help that was asked for, and puts any other complaint of the parser on one line.
fn usage(error: &clap::Error) -> Result<u8> {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        let _ = error.print();
        return Ok(if error.use_stderr() { Failure::OURS } else { 0 });
    }
    let text = error.to_string();
    let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    let words: Vec<_> = cause.split_whitespace().collect();
    let args: Vec<_> = env::args_os().skip(1).map(|arg| arg.display().to_string()).collect();
    let name = args.iter().find(|arg| Command::has_subcommand(arg));
    let advice = advice::for_usage(error, &args, name.map(String::as_str));
    let advice = advice.map(|it| it + ", or ").unwrap_or_default();
    let failure = Failure::new(format_args!("{}; {advice}see --help", words.join(" ")));
    if name.is_some_and(|name| !RuntimeCommand::has_subcommand(name)) {
        return Err(failure);
    }
    let _ = LogOptions::salvage(&args).start();
    let for_engine = RuntimeCommand::failed(false, failure.clone());
    Err(if name.is_some() { for_engine } else { failure })
}

#[test]
fn the_parser_is_consistent() {
    help::arrange(<Cli>::command()).debug_assert();
}
