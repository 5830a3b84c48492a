//! Ravelin's own log.

use std::fmt;
use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;

use chrono::{SecondsFormat, Utc};
use clap::{Args, ValueEnum};
use serde_json::json;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

use crate::failure::{Attempt, Result};

#[derive(Args)]
#[command(next_help_heading = "Logging")]
pub struct LogOptions {
    /// Append Ravelin's own log to FILE
    #[arg(long, global = true, value_name = "FILE")]
    pub log: Option<PathBuf>,

    /// How much to log: error, warn, info, debug or trace
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info", requires = "log")]
    log_level: Level,

    /// How to write the log
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text")]
    log_format: Format,

    /// The same as --log-level debug
    #[arg(long, global = true)]
    debug: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    /// A line each, with `level`, `msg` and `time`
    Json,
}

impl LogOptions {
    /// The log that a command line names, even though something else is wrong with it.
    pub fn salvage(args: &[String]) -> Self {
        let value = |flag: &str| {
            let joined = args.iter().find_map(|arg| arg.strip_prefix(flag)?.strip_prefix('='));
            joined.or_else(|| args.iter().skip_while(|&arg| arg != flag).nth(1).map(String::as_str))
        };
        let log_format =
            if value("--log-format") == Some("json") { Format::Json } else { Format::Text };
        Self {
            log: value("--log").map(PathBuf::from),
            log_level: Level::ERROR,
            log_format,
            debug: false,
        }
    }

    /// Gives the log's descriptor, which stays open for good.
    pub fn start(&self) -> Result<Option<RawFd>> {
        let Some(path) = &self.log else { return Ok(None) };
        let file = File::options().create(true).append(true).open(path);
        let file = file.to(format_args!("open the log {}", path.display()))?;
        let (fd, level) =
            (file.as_raw_fd(), if self.debug { Level::DEBUG } else { self.log_level });
        // Libraries log failures that we go on to handle, and engines show the last error.
        let ours = Targets::new().with_target("ravelin", level);
        // Its complaints about a full disk would go to the guest's standard error.
        let logger = tracing_subscriber::fmt()
            .with_writer(file)
            .with_max_level(level)
            .log_internal_errors(false);
        match self.log_format {
            Format::Text => logger.finish().with(ours).init(),
            Format::Json => logger.event_format(JsonLines).finish().with(ours).init(),
        }
        Ok(Some(fd))
    }
}

/// The format that container engines read.
struct JsonLines;

impl<S, N> FormatEvent<S, N> for JsonLines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<S, N>,
        mut out: Writer,
        event: &Event,
    ) -> fmt::Result {
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        let level = match *event.metadata().level() {
            Level::WARN => "warning".into(),
            level => level.as_str().to_lowercase(),
        };
        let time = Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true);
        writeln!(out, "{}", json!({"level": level, "msg": message, "time": time}))
    }
}
