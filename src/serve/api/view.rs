//! Sandboxes as JSON.

use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::{Value, json};

use crate::serve::Server;
use crate::serve::sandbox::Sandbox;

/// The release of E2B's agent from which on the SDK uses all of its features.
const AGENT_VERSION: &str = "0.6.4";

pub fn time(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Micros, true)
}

fn identity(sandbox: &Sandbox) -> Value {
    let size = sandbox.size();
    json!({
        "sandboxID": sandbox.id,
        "templateID": sandbox.charter.template,
        "alias": sandbox.charter.template,
        "clientID": "ravelin",
        "envdVersion": AGENT_VERSION,
        "cpuCount": size.cpus,
        "memoryMB": size.memory >> 20,
        "diskSizeMB": size.disk >> 20,
    })
}

/// What a client needs to use it.
pub fn access(server: &Server, sandbox: &Sandbox) -> Value {
    let domain = server
        .options
        .domain
        .clone()
        .unwrap_or_else(|| format!("localhost:{}", server.address.port()));
    merge(
        identity(sandbox),
        json!({
            "domain": domain,
            "envdAccessToken": sandbox.token.reveal(),
            "trafficAccessToken": sandbox.traffic_token.reveal(),
        }),
    )
}

/// What a list shows.
pub fn summary(sandbox: &Sandbox) -> Value {
    let life = sandbox.life();
    merge(
        identity(sandbox),
        json!({
            "state": if life.is_paused() { "paused" } else { "running" },
            "startedAt": time(sandbox.born),
            "endAt": time(life.end_at),
            "pausedRetentionSeconds": life.retention.map(|it| it.as_secs()),
            "expiresAt": life.expires_at().map(time),
            "metadata": sandbox.charter.metadata,
        }),
    )
}

pub fn details(server: &Server, sandbox: &Sandbox) -> Value {
    let charter = &sandbox.charter;
    merge(
        merge(access(server, sandbox), summary(sandbox)),
        json!({
            "allowInternetAccess": charter.allows_internet,
            "network": charter.network,
            "lifecycle": {
                "autoResume": charter.resumes_itself,
                "onTimeout": if charter.pauses_itself { "pause" } else { "kill" },
            },
        }),
    )
}

pub fn alias(template: &str) -> Value {
    json!({ "templateID": template, "public": false })
}

/// The fields of two objects.
fn merge(mut one: Value, other: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut one, other) {
        fields.extend(more);
    }
    one
}
