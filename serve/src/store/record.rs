//! `record.json`: all that the server knows of a saved sandbox. It grants nothing, and only names the
//! template that does.

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::{DateTime, Utc};
use ravelin_control::{JobId, TerminalSize, Usage};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::{Attempt, Config};

/// Goes up with each change that an older server would misread. Every earlier version must go on loading.
/// Version 2 has added tenants.
const VERSION: u32 = 2;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub saved_at: DateTime<Utc>,
    pub sandbox_id: String,
    pub config: Config,
    pub usage: Usage,
    /// False if only the files were saved.
    pub has_memory: bool,
    pub processes: Vec<ProcessRecord>,
    pub role: Role,
    /// The `hide` of the policy under which it ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hidden: Option<BTreeSet<String>>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The sandbox itself, which is paused or parked.
    Sandbox(SandboxRecord),
    Snapshot {
        id: String,
        is_named: bool,
        attempt: Option<Attempt>,
    },
    /// The files of a template that a client has built.
    Build {
        id: String,
    },
    /// A copy that no later server needs. It may have a copy of the changes folder too.
    Copy {
        has_changes: bool,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxRecord {
    pub created_at: DateTime<Utc>,
    pub end_at: DateTime<Utc>,
    /// Missing if the sandbox was running when its server ended.
    pub paused_at: Option<DateTime<Utc>>,
    pub retention: Option<Duration>,
    pub token: String,
    pub traffic_token: String,
    /// Whether its changes are kept for review.
    pub keeps_changes: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ProcessRecord {
    pub pid: u32,
    pub job: JobId,
    pub tag: Option<String>,
    pub config: Value,
    pub terminal: Option<TerminalSize>,
    pub time_left: Option<Duration>,
    pub input: InputRecord,
    pub has_listeners: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct InputRecord {
    /// In base64.
    pub unread: String,
    pub is_closed: bool,
}

impl Record {
    /// It has no processes yet.
    pub fn new(
        sandbox_id: String,
        config: Config,
        usage: Usage,
        has_memory: bool,
        role: Role,
    ) -> Self {
        Self {
            version: VERSION,
            saved_at: Utc::now(),
            sandbox_id,
            config,
            usage,
            has_memory,
            processes: Vec::new(),
            role,
            hidden: None,
        }
    }

    pub fn parse(text: &[u8]) -> Result<Self, String> {
        super::parse_versioned(text, VERSION)
    }
}

/// The record is made of types that have other uses too, and a change to any of them could lose sandboxes.
#[test]
fn a_record_of_the_first_version_is_read_and_written_alike() {
    let text = include_bytes!("record-1.json");
    let again = serde_json::to_value(Record::parse(text).unwrap()).unwrap();
    assert_eq!(again, serde_json::from_slice::<Value>(text).unwrap());
}
