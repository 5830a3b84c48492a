//! The command line. Scripts rely on its names, so they never change.

mod layout;
mod network;
mod run_options;
mod support;
mod user;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use tracing::Level;

use self::run_options::RunOptions;
use crate::failure::{Attempt, Failure, Result};

/// Runs Linux programs on a kernel of their own, in user space.
#[derive(Parser)]
#[command(name = "ravelin", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Append Ravelin's own log to FILE
    #[arg(long, global = true, value_name = "FILE", help_heading = "Logging")]
    log: Option<PathBuf>,

    /// How much to log: error, warn, info, debug or trace
    #[arg(long, global = true, value_name = "LEVEL", help_heading = "Logging")]
    #[arg(default_value = "info", requires = "log")]
    log_level: Level,
}

#[derive(Subcommand)]
enum Command {
    /// Run one command in a new sandbox
    ///
    /// The host's system folders and the current folder are visible, copy-on-write: the command may
    /// write anywhere, and the host does not change. Nothing else of the host is visible.
    Do(Box<RunOptions>),
    /// List Linux's syscalls, and how much of each works
    Syscalls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

/// Does what the command line says, and gives the exit status.
pub fn run() -> Result<u8> {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error),
    };
    let log = cli.log.map(|path| start_log(&path, cli.log_level)).transpose()?;
    match cli.command {
        Command::Do(options) => crate::launch::run(options.into_spec()?, log),
        Command::Syscalls { json: false } => print(support::table().as_bytes()),
        Command::Syscalls { json: true } => print(support::json().as_bytes()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "ravelin", &mut script);
            print(&script)
        }
    }
}

/// Gives the log's descriptor, which stays open for good.
fn start_log(path: &Path, level: Level) -> Result<RawFd> {
    let file = File::options().create(true).append(true).open(path);
    let file = file.to(format_args!("open the log {}", path.display()))?;
    let fd = file.as_raw_fd();
    let logger = tracing_subscriber::fmt().with_writer(file).with_max_level(level);
    // Its complaints about a full disk would go to the guest's standard error.
    logger.log_internal_errors(false).init();
    Ok(fd)
}

fn print(output: &[u8]) -> Result<u8> {
    match io::stdout().write_all(output) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(0),
        result => result.map(|()| 0).to("write to standard output"),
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
    Err(Failure::new(format_args!("{}; see --help", words.join(" "))))
}

#[test]
fn the_parser_is_consistent() {
    Cli::command().debug_assert();
}
