//! The figures of the server, or of one tenant, in Prometheus's text format.

use std::fmt::{Display, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hyper::StatusCode;

use crate::error::Result;
use crate::sandbox::{End, lock};
use crate::server::Server;
use crate::tenant::Tenant;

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

    fn render(&self, page: &mut Page) {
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

/// What `reader` may know: the figures of the whole server, or else only its own.
pub fn render(server: &Server, reader: &Tenant) -> Result<String> {
    let (grant, mut page) = (server.grant(reader), Page::default());
    let only = (!grant.sees_server).then_some(&*reader.name);
    let is_shown = |tenant: &Tenant| only.is_none_or(|name| name == tenant.name);
    let mut sandboxes = server.sandboxes.alive();
    sandboxes.retain(|it| is_shown(&it.tenant));
    let paused = sandboxes.iter().filter(|it| it.state().is_paused()).count();
    let commands: usize = sandboxes.iter().map(|it| lock(&it.processes).len()).sum();
    let tenants = server.tenants.all().into_iter().filter(|it| is_shown(it));

    page.family("sandboxes", "gauge", "Sandboxes that are alive.");
    page.sample("{state=\"running\"}", sandboxes.len() - paused);
    page.sample("{state=\"paused\"}", paused);
    page.family("sandboxes_max", "gauge", "The most sandboxes at once.");
    page.sample("", only.and(grant.max_sandboxes).unwrap_or(server.sandboxes.most));
    page.family("snapshots", "gauge", "Snapshots that are kept.");
    page.sample("", tenants.map(|it| it.snapshots.count()).sum::<usize>());
    page.family("saved_bytes", "gauge", "The disk that paused sandboxes and snapshots take.");
    page.sample("", server.store.as_ref().map_or(Ok(0), |it| it.used(only))?);
    page.family("saved_bytes_max", "gauge", "The most disk that they may take.");
    page.sample("", only.and(grant.max_saved).unwrap_or(server.options.max_saved));
    page.family("commands", "gauge", "Commands and terminals that are running.");
    page.sample("", commands);
    if grant.sees_server {
        let help = "The share of the room for sandboxes that is taken. At 1 there is none left.";
        page.family("load", "gauge", help);
        page.sample("", server.room.load(&server.sandboxes));
        server.metrics.render(&mut page);
    }
    Ok(page.text)
}

#[derive(Default)]
struct Page {
    text: String,
    /// The name of the family that is being written.
    name: &'static str,
}

impl Page {
    fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.name = name;
        let _ = writeln!(self.text, "# HELP ravelin_{name} {help}\n# TYPE ravelin_{name} {kind}");
    }

    fn sample(&mut self, suffix: &str, value: impl Display) {
        let _ = writeln!(self.text, "ravelin_{}{suffix} {value}", self.name);
    }
}
