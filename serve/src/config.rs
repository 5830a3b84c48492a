//! What a client has asked of a sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use hyper::header::HeaderMap;
use ravelin_spec::{Narrowing, inert};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::error::{Kind, Result};

/// The tenant of `RAVELIN_API_KEY`.
pub const DEFAULT_TENANT: &str = "default";
/// The key of a sandbox's metadata that holds its MCP workspace.
pub const WORKSPACE: &str = "mcp-workspace";

const ID_VARIABLE: &str = "E2B_SANDBOX_ID";

/// What a sandbox was created with. It is part of a [record](crate::store::Record) on disk.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Config {
    /// Missing for the default tenant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    pub template: String,
    /// The longest that its template lets it last. It is the template of today that counts.
    #[serde(skip)]
    pub lifetime: Option<Duration>,
    /// In bytes. The template may give less, also of `cpus`.
    pub memory: Option<u64>,
    pub cpus: Option<f64>,
    pub narrowing: Narrowing,
    pub timeout: Duration,
    pub retention: Option<Duration>,
    pub pauses_itself: bool,
    /// Whether a pause at the timeout keeps the processes.
    pub pauses_with_memory: bool,
    pub resumes_itself: bool,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub has_public_ports: bool,
    pub shows_local_ports: bool,
    pub host_mask: Option<String>,
    pub attempt: Option<Attempt>,
    /// This and `network` are only shown to clients.
    pub allows_internet: Option<bool>,
    pub network: Value,
    /// The operator's template that is its ceiling, if a client has built its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    /// The [file](crate::template::Template::file) from which its policy was read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy_file: Option<String>,
    /// The id of its root's OCI image. A tag may stand for another by the time that it is resumed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// The user for requests that name none, if not the policy's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeMount>,
    #[serde(default, skip_serializing_if = "HeaderRules::is_empty")]
    pub header_rules: HeaderRules,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct VolumeMount {
    pub id: String,
    pub name: String,
    pub path: String,
}

/// For each host, the values of headers by their names. A value may have the placeholders of secrets.
pub type HeaderRules = BTreeMap<String, BTreeMap<String, String>>;

/// The part of a [`Config`] that a client can change later.
#[derive(Clone)]
pub struct NetworkRules {
    pub narrowing: Narrowing,
    pub headers: HeaderRules,
    pub allows_internet: Option<bool>,
    pub shown: Value,
}

/// A guest's path from the root, with `.` and `..` taken as text.
pub fn clean_path(path: &str) -> String {
    let names = path.split('/').fold(Vec::new(), |mut names, name| {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            _ => names.push(name),
        }
        names
    });
    format!("/{}", names.join("/"))
}

/// Digests of a request that has an `Idempotency-Key`, by which a second try of it is known.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub key: String,
    pub body: String,
}

impl Config {
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

    pub fn tenant(&self) -> &str {
        self.tenant.as_deref().unwrap_or(DEFAULT_TENANT)
    }

    /// The name of the operator's template that says what the sandbox may have.
    pub fn policy(&self) -> &str {
        self.policy.as_ref().unwrap_or(&self.template)
    }

    pub fn set_network(&mut self, rules: NetworkRules) {
        (self.narrowing, self.allows_internet, self.network) =
            (rules.narrowing, rules.allows_internet, rules.shown);
        self.header_rules = rules.headers;
    }

    pub fn into_network(self) -> NetworkRules {
        let Self { narrowing, header_rules: headers, allows_internet, network: shown, .. } = self;
        NetworkRules { narrowing, headers, allows_internet, shown }
    }

    /// Sets the variables that E2B gives every command, unless the client has set them.
    pub fn add_standard_env(&mut self, id: &str) {
        let own = [(ID_VARIABLE, id), ("E2B_TEMPLATE_ID", &self.template), ("E2B_SANDBOX", "true")];
        for (name, value) in own {
            self.env.entry(name.into()).or_insert(value.into());
        }
    }

    /// The variables for a copy of the sandbox `id`.
    pub fn env_for_copy(&self, id: &str) -> BTreeMap<String, String> {
        let mut env = self.env.clone();
        env.retain(|name, value| name != ID_VARIABLE || value != id);
        env
    }
}

impl Attempt {
    /// `subject` says what the request makes. One key may serve for several subjects.
    pub fn of(headers: &HeaderMap, subject: &str, body: &[u8]) -> Option<Self> {
        let key = Sha256::digest(headers.get("idempotency-key")?);
        let (key, body) = (inert::hex(&key), inert::hex(&Sha256::digest(body)));
        Some(Self { key: format!("{key} {subject}"), body })
    }

    /// Whether `earlier` was a try of the same request. Fails if only its key was the same.
    pub fn repeats(&self, earlier: Option<&Self>) -> Result<bool> {
        match earlier.filter(|it| it.key == self.key) {
            Some(it) if it != self => {
                Kind::Conflict.fail("another request has had that Idempotency-Key")
            }
            earlier => Ok(earlier.is_some()),
        }
    }
}
