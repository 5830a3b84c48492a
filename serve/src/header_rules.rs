//! E2B's `rules`: the headers that the network gofer sets on a sandbox's requests.
//!
//! The gofer gets each value in a variable of the launcher, as it does for `--secret`. So no value is in
//! a spec, which the Sentry inherits.

use std::collections::BTreeMap;
use std::sync::Arc;

use hyper::header::HeaderName;
use ravelin_gofer::net::{MAX_VALUE, Route, Usage, is_framing};
use ravelin_spec::Injection;
use serde::{Deserialize, Serialize};

use crate::config::HeaderRules;
use crate::error::{Kind, Result};
use crate::vault::{PLACEHOLDER, Stored, Vault};

const MOST_HEADERS: usize = 256;
/// Of all values together, which must fit in a program's environment.
const MOST_BYTES: usize = 256 << 10;
/// A literal value is masked in responses if its header's name has one of these words. Any other, such as
/// a media type, may well be in a response for its own reasons.
const CREDENTIALS: [&str; 6] = ["auth", "cookie", "key", "password", "secret", "token"];
const SHORTEST_CREDENTIAL: usize = 8;

/// What a launcher is given for some rules, as the secrets are now.
#[derive(Clone, Default, PartialEq)]
pub struct Injections(Vec<(Injection, String)>);

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    #[serde(skip_serializing_if = "Option::is_none")]
    transform: Option<Transform>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    #[serde(default)]
    headers: BTreeMap<String, String>,
}

pub type AskedRules = BTreeMap<String, Vec<Rule>>;

/// No error quotes a value.
pub fn check(asked: &Option<AskedRules>, vault: &Vault) -> Result<HeaderRules> {
    let mut all = HeaderRules::new();
    for (host, rules) in asked.iter().flatten() {
        let refuse = |why| Kind::Invalid.because(format!("rules cannot have '{host:.300}': {why}"));
        let route = host.parse::<Route>().map_err(|why| refuse(why.to_string()))?;
        let headers = all.entry(route.to_string()).or_default();
        for (name, value) in rules.iter().flat_map(|it| &it.transform).flat_map(|it| &it.headers) {
            check_header(name, value, vault)
                .map_err(|why| refuse(format!("'{name:.100}' {why}")))?;
            headers.insert(name.to_ascii_lowercase(), value.clone());
        }
    }
    let count: usize = all.values().map(|it| it.len().max(1)).sum();
    let size = || Injections::of(&all, vault).variables().map(|it| it.1.len()).sum::<usize>();
    match count <= MOST_HEADERS && size() <= MOST_BYTES {
        true => Ok(all),
        false => Kind::Invalid
            .fail(format!("rules may have at most {MOST_HEADERS} headers, of 256 KiB in all")),
    }
}

fn check_header(name: &str, value: &str, vault: &Vault) -> Result<(), String> {
    Err(match (HeaderName::try_from(name), fill(value, vault)) {
        (Err(_), _) => "is not the name of a header".into(),
        (Ok(name), _) if is_framing(&name) => "is a header that no rule can set".into(),
        (_, Err(reference)) => format!("names the secret '{reference:.128}', which does not exist"),
        _ if value.contains("${e2b.identity.") => {
            "has an identity token, and iam is not served".into()
        }
        (_, Ok((filled, _))) if is_value(&filled) => return Ok(()),
        _ => "must have 1 to 16,384 bytes, and no control character".into(),
    })
}

pub fn is_used(placeholder: &str, rules: &HeaderRules) -> bool {
    let mut values = rules.values().flat_map(BTreeMap::values);
    values.any(|it| it.to_ascii_lowercase().contains(placeholder))
}

impl Injections {
    /// A header whose secret has been deleted, or has grown too long for it, is left as the guest sends it.
    pub fn of(rules: &HeaderRules, vault: &Vault) -> Self {
        let mut all = Self::default();
        for (host, headers) in rules {
            all.add(Some(host), Usage::Exemption, "");
            for (name, template) in headers {
                let Some((value, secrets)) =
                    fill(template, vault).ok().filter(|it| is_value(&it.0))
                else {
                    continue;
                };
                let only_if =
                    secrets.iter().any(|it| it.random.is_some()).then(|| template.clone());
                all.add(Some(host), Usage::Header { name: name.clone(), only_if }, &value);
                secrets.iter().for_each(|it| all.add(None, Usage::Masked, &it.value));
                // The first word of several is a scheme, such as `Bearer`.
                let literal = value.trim().split_once(' ').map_or(value.trim(), |it| it.1);
                let is_credential = CREDENTIALS.iter().any(|it| name.contains(it));
                if secrets.is_empty() && is_credential && literal.len() >= SHORTEST_CREDENTIAL {
                    all.add(None, Usage::Masked, literal);
                }
            }
        }
        all
    }

    fn add(&mut self, host: Option<&String>, usage: Usage, value: &str) {
        let variable = format!("RAVELIN_HEADER_{}", self.0.len());
        self.0.push((Injection { variable, host: host.cloned(), usage }, value.into()));
    }

    pub fn for_spec(&self) -> Vec<Injection> {
        self.0.iter().map(|it| it.0.clone()).collect()
    }

    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(injection, value)| (&*injection.variable, &**value))
    }
}

pub fn is_value(text: &str) -> bool {
    (1..=MAX_VALUE).contains(&text.trim_ascii().len())
        && !text.trim_ascii().contains(|it: char| it.is_ascii_control())
}

/// Puts the secrets' values in place of their placeholders, and also gives those secrets. The error is
/// what a placeholder has that stands for none.
fn fill<'a>(template: &'a str, vault: &Vault) -> Result<(String, Vec<Arc<Stored>>), &'a str> {
    let mut parts = template.split(PLACEHOLDER);
    let (mut filled, mut secrets) = (String::from_iter(parts.next()), Vec::new());
    // A longer value is refused anyway.
    while let Some(part) = parts.next().filter(|_| filled.len() <= MAX_VALUE) {
        let (reference, rest) = part.split_once('}').ok_or("")?;
        let secret = vault.behind(reference).ok_or(reference)?;
        filled.extend([secret.value.trim_ascii(), rest]);
        secrets.push(secret);
    }
    Ok((filled, secrets))
}
