//! The network rules that a client asks for, at the start or later.

use ravelin_gofer::net::Rule;
use ravelin_spec::Narrowing;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::refuse_unknown;
use crate::config::NetworkRules;
use crate::error::{Kind, Result};
use crate::header_rules::{self, AskedRules};
use crate::http::{self, Response};
use crate::sandbox::Sandbox;
use crate::server::Server;
use crate::template::Template;

const MAX_RULES: usize = 256;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Update {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    rules: Option<AskedRules>,
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    allows_internet: Option<bool>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// `PUT /sandboxes/ID/network`. What the request leaves out is cleared.
pub async fn update(server: &Server, sandbox: &Sandbox, asked: Update) -> Result<Response> {
    refuse_unknown(&asked.rest)?;
    let narrowing = narrowing(&asked.allow_out, &asked.deny_out, asked.allows_internet)?;
    match server.policy_of(&sandbox.config) {
        Ok(template) => check(&template, &narrowing)?,
        Err(_) if narrowing.is_exclusive() && narrowing.allowed.is_empty() => {}
        // The SDK would take a 404 to mean that the sandbox is missing.
        Err(error) => return Kind::Conflict.fail(error.message),
    }
    let headers = header_rules::check(&asked.rules, &sandbox.tenant.vault)?;
    let mut shown = sandbox.config.network.as_object().cloned().unwrap_or_default();
    let fields = [
        ("allowOut", json!(asked.allow_out)),
        ("denyOut", json!(asked.deny_out)),
        ("rules", json!(asked.rules)),
    ];
    for (name, value) in fields {
        shown.remove(name);
        shown.extend((!value.is_null()).then(|| (name.into(), value)));
    }
    let rules = NetworkRules {
        narrowing,
        headers,
        allows_internet: asked.allows_internet,
        shown: shown.into(),
    };
    sandbox.set_network(Some(rules)).await.map(|()| http::no_content())
}

pub fn narrowing(
    allowed: &Option<Vec<String>>,
    denied: &Option<Vec<String>>,
    allows_internet: Option<bool>,
) -> Result<Narrowing> {
    let allowed = rules("allowOut", allowed.clone(), |_| true)?;
    let mut denied = rules("denyOut", denied.clone(), Rule::is_range)?;
    denied.extend((allows_internet == Some(false)).then(|| Narrowing::EVERYTHING.into()));
    Ok(Narrowing { allowed, denied })
}

/// Fails if `narrowing` asks for more than the template allows.
pub fn check(template: &Template, narrowing: &Narrowing) -> Result<()> {
    let Some(rule) = template.forbids(narrowing) else { return Ok(()) };
    Kind::Invalid.fail(format!(
        "allowOut cannot have '{rule:.300}': the template '{}' does not allow all of it; add it to the template's allow-net",
        template.name
    ))
}

fn rules(field: &str, texts: Option<Vec<String>>, fits: fn(&Rule) -> bool) -> Result<Vec<String>> {
    let texts = texts.unwrap_or_default();
    if texts.len() > MAX_RULES {
        return Kind::Invalid.fail(format!("{field} may have at most {MAX_RULES} entries"));
    }
    for text in &texts {
        let cause = match text.parse::<Rule>() {
            Ok(rule) if fits(&rule) => continue,
            Ok(_) => "it takes only addresses and ranges".into(),
            Err(error) => error.to_string(),
        };
        return Kind::Invalid.fail(format!("{field} cannot have '{text:.300}': {cause}"));
    }
    Ok(texts)
}
