//! What sandboxes use. Each is measured when it starts and whenever a client asks, so that an idle
//! one is left asleep. The figures are its Sentry's, and are only shown.

use std::collections::VecDeque;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use hyper::StatusCode;
use serde_json::{Map, Value, json};

use super::view;
use crate::serve::error::Result;
use crate::serve::http::{self, Query, Response};
use crate::serve::sandbox::Sandbox;
use crate::serve::wire::{Request, Usage};
use crate::serve::{Server, lock};

const MOST_SAMPLES: usize = 120;

/// Oldest first.
#[derive(Default)]
pub struct History(VecDeque<Sample>);

struct Sample {
    time: DateTime<Utc>,
    usage: Usage,
    /// The percentage of its processors that it has used since the sample before.
    load: f64,
}

impl History {
    fn add(&mut self, time: DateTime<Utc>, usage: Usage) {
        // One for each second is enough, but the first stays to count the load from.
        if self.0.len() > 1 {
            self.0.pop_back_if(|last| last.time.timestamp() == time.timestamp());
        }
        let load = self.0.back().map_or(0.0, |last| {
            let used = usage.cpu_time.saturating_sub(last.usage.cpu_time).as_secs_f64();
            let had = (time - last.time).as_seconds_f64() * f64::from(usage.cpus);
            if had > 0.0 { (100.0 * used / had).min(100.0) } else { 0.0 }
        });
        if self.0.len() == MOST_SAMPLES {
            self.0.pop_front();
        }
        self.0.push_back(Sample { time, usage, load });
    }
}

impl Sandbox {
    pub async fn measure(self: &Arc<Self>) -> Result<()> {
        let usage = self.ask(&Request::Measure).await?;
        lock(&self.history).add(Utc::now(), usage);
        Ok(())
    }

    pub(super) fn has_started(&self) -> bool {
        !lock(&self.history).0.is_empty()
    }

    /// The latest sample, for what does not change in it.
    pub(super) fn size(&self) -> Usage {
        lock(&self.history).0.back().map(|it| it.usage).unwrap_or_default()
    }
}

pub async fn of_one(sandbox: &Arc<Sandbox>, query: &Query) -> Result<Response> {
    let span = query.parse("start")?.unwrap_or(0)..=query.parse("end")?.unwrap_or(i64::MAX);
    sandbox.measure().await?;
    let history = lock(&sandbox.history);
    let samples = history.0.iter().filter(|it| span.contains(&it.time.timestamp()));
    Ok(http::json(StatusCode::OK, &samples.map(show).collect()))
}

/// The latest sample of each. Those that have ended are left out.
pub async fn of_many(server: &Server, query: &Query) -> Result<Response> {
    let mut latest = Map::new();
    for id in query.get("sandbox_ids").unwrap_or_default().split(',') {
        if let Some(sandbox) = server.sandboxes.find(id)
            && sandbox.measure().await.is_ok()
        {
            latest.extend(lock(&sandbox.history).0.back().map(|it| (id.into(), show(it))));
        }
    }
    Ok(http::json(StatusCode::OK, &json!({ "sandboxes": latest })))
}

fn show(Sample { time, usage, load }: &Sample) -> Value {
    json!({
        "timestamp": view::time(*time),
        "timestampUnix": time.timestamp(),
        "cpuCount": usage.cpus,
        "cpuUsedPct": (load * 100.0).round() / 100.0,
        "memTotal": usage.memory,
        "memUsed": usage.memory_used,
        "memCache": usage.memory_in_files,
        "diskTotal": usage.disk,
        "diskUsed": usage.disk_used,
    })
}
