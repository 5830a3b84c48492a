//! The server's counters, and Prometheus's text format.

use std::fmt::{Display, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hyper::StatusCode;

use crate::sandbox::End;

#[derive(Default)]
pub struct Metrics {
    started: AtomicU64,
    /// The microseconds that those starts have taken.
    starting: AtomicU64,
    /// Killed, timed out and failed.
    ended: [AtomicU64; 3],
    /// By the first digit of the status.
    responses: [AtomicU64; 5],
    pub commands: AtomicU64,
    pub connections: AtomicU64,
}

impl Metrics {
    pub fn count_start(&self, time: Duration) {
        self.started.fetch_add(1, Relaxed);
        self.starting.fetch_add(time.as_micros() as u64, Relaxed);
    }

    pub fn count_end(&self, end: &End) {
        let index = match end {
            End::Killed => 0,
            End::TimedOut => 1,
            End::Failed(_) => 2,
            End::Parked => return,
        };
        self.ended[index].fetch_add(1, Relaxed);
    }

    /// A guest's server may answer with any number.
    pub fn count_response(&self, status: StatusCode) {
        self.responses[usize::from(status.as_u16() / 100).clamp(1, 5) - 1].fetch_add(1, Relaxed);
    }

    pub fn render(&self, page: &mut Page) {
        let started = self.started.load(Relaxed);
        page.family("sandboxes_created_total", "counter", "Sandboxes that have started.");
        page.sample("", started);
        page.family("sandboxes_ended_total", "counter", "Sandboxes that have ended.");
        for (reason, count) in ["killed", "timeout", "failed"].iter().zip(&self.ended) {
            page.sample(&format!("{{reason=\"{reason}\"}}"), count.load(Relaxed));
        }
        page.family("sandbox_start_seconds", "summary", "The time that sandboxes took to start.");
        page.sample("_sum", Duration::from_micros(self.starting.load(Relaxed)).as_secs_f64());
        page.sample("_count", started);
        let help = "Commands and terminals that have started.";
        page.family("commands_started_total", "counter", help);
        page.sample("", self.commands.load(Relaxed));
        page.family("http_connections", "gauge", "Open connections of clients.");
        page.sample("", self.connections.load(Relaxed));
        page.family("http_requests_total", "counter", "Requests that have been answered.");
        for (class, count) in (1..).zip(&self.responses) {
            page.sample(&format!("{{code=\"{class}xx\"}}"), count.load(Relaxed));
        }
    }
}

#[derive(Default)]
pub struct Page {
    pub text: String,
    /// The name of the family that is being written.
    name: &'static str,
}

impl Page {
    pub fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.name = name;
        let _ = writeln!(self.text, "# HELP ravelin_{name} {help}\n# TYPE ravelin_{name} {kind}");
    }

    pub fn sample(&mut self, suffix: &str, value: impl Display) {
        let _ = writeln!(self.text, "ravelin_{}{suffix} {value}", self.name);
    }
}
