//! The routes that store, list and delete secrets. None gives a value back.

use std::collections::BTreeMap;
use std::sync::Arc;

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::task::JoinSet;

use super::list::{PAGE, page};
use super::{MAX_NAME, refuse_unknown};
use crate::cluster::Call;
use crate::error::{Error, Kind, Result};
use crate::header_rules::{is_used, is_value};
use crate::http::{self, Query, Response};
use crate::server::Server;
use crate::tenant::Tenant;
use crate::vault::{ID_PREFIX, Stored};

const MAX_METADATA: usize = 8192;

type Metadata = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewSecret {
    name: String,
    randomized_placeholder: Option<bool>,
    #[serde(flatten)]
    version: NewVersion,
}

#[derive(Deserialize)]
pub struct NewVersion {
    /// Of any type, since a parser's complaint would quote it.
    value: Value,
    metadata: Option<Metadata>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl NewVersion {
    fn checked(self) -> Result<(String, Option<Metadata>)> {
        refuse_unknown(&self.rest)?;
        if self.metadata.iter().flatten().map(|it| it.0.len() + it.1.len()).sum::<usize>()
            > MAX_METADATA
        {
            return Kind::Invalid
                .fail(format!("a secret's metadata may have at most {MAX_METADATA} bytes"));
        }
        match self.value {
            Value::String(value) if is_value(&value) => Ok((value, self.metadata)),
            _ => Kind::Invalid.fail("a secret's value goes in a header, so it must be text of 1 to 16,384 bytes, with no control character"),
        }
    }
}

pub async fn create(
    server: &Arc<Server>,
    tenant: &Arc<Tenant>,
    asked: NewSecret,
) -> Result<Response> {
    let (name, (value, metadata)) = (asked.name.to_ascii_lowercase(), asked.version.checked()?);
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if !is_plain || !(1..=MAX_NAME).contains(&name.len()) || name.starts_with(ID_PREFIX) {
        return Kind::Invalid.fail(format!(
            "a secret's name has at most {MAX_NAME} letters, digits, dashes and underscores, and does not start with {ID_PREFIX}"
        ));
    }
    let is_random = asked.randomized_placeholder.unwrap_or_default();
    let new = Stored::new(name, value, metadata.unwrap_or_default(), is_random);
    let secret = tenant.change(|| tenant.vault.add(new))?;
    // A sandbox may have a rule for an earlier secret of this name.
    pass_on(server, tenant, &secret).await?;
    Ok(http::json(StatusCode::CREATED, &show(&secret)))
}

pub fn get(tenant: &Tenant, key: &str, query: &Query) -> Result<Response> {
    let mut shown = show(&*tenant.vault.require(key)?);
    if query.parse("includePlaceholder")? == Some(false) {
        shown.as_object_mut().map(|it| it.remove("placeholder"));
    }
    Ok(http::json(StatusCode::OK, &shown))
}

/// Newest first.
pub fn list(tenant: &Tenant, query: &Query) -> Result<Response> {
    page(
        tenant.vault.all(),
        query,
        PAGE,
        false,
        |it| (it.created_at.timestamp_micros(), &it.id),
        show,
    )
}

pub async fn update(
    server: &Arc<Server>,
    tenant: &Arc<Tenant>,
    key: &str,
    asked: NewVersion,
) -> Result<Response> {
    let (value, metadata) = asked.checked()?;
    let secret = tenant.change(|| tenant.vault.update(key, value, metadata))?;
    pass_on(server, tenant, &secret).await?;
    Ok(http::json(StatusCode::OK, &show(&secret)))
}

pub async fn delete(server: &Arc<Server>, tenant: &Arc<Tenant>, key: &str) -> Result<Response> {
    let secret = tenant.change(|| tenant.vault.delete(key))?;
    pass_on(server, tenant, &secret).await?;
    Ok(http::no_content())
}

/// Returns once no sandbox sends an earlier value.
async fn pass_on(server: &Arc<Server>, tenant: &Arc<Tenant>, secret: &Stored) -> Result<()> {
    let (server, tenant, placeholder) = (server.clone(), tenant.clone(), secret.placeholder());
    // In a task of its own, it does not stop if the client hangs up.
    let task = tokio::spawn(async move {
        let elsewhere = async {
            let Some(cluster) = &server.cluster else { return Ok(Vec::new()) };
            let call =
                Call::Renew { tenant: tenant.name.clone(), placeholder: placeholder.clone() };
            cluster.call_all::<()>(&call).await
        };
        let (here, elsewhere) = tokio::join!(renew(&server, &tenant, &placeholder), elsewhere);
        let refuse = |error: Error| format!("the secret has changed, but {}", error.message);
        elsewhere.and(here).map_err(|error| Kind::Unavailable.because(refuse(error)))
    });
    task.await?
}

/// Gives this server's sandboxes the value that the secret behind `placeholder` has now.
pub async fn renew(server: &Server, tenant: &Tenant, placeholder: &str) -> Result<()> {
    let all = server.sandboxes.of(tenant).into_iter();
    let users = all.filter(|it| is_used(placeholder, &it.current_config().header_rules));
    let renewals = JoinSet::from_iter(users.map(|sandbox| async move {
        sandbox.set_network(None).await.or_else(|error| match sandbox.state().end() {
            Some(_) => Ok(()),
            None => Err(error),
        })
    }));
    renewals.join_all().await.into_iter().collect()
}

fn show(secret: &Stored) -> Value {
    json!({
        "secretID": secret.id,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": secret.metadata,
        "createdAt": secret.created_at,
        "updatedAt": secret.updated_at,
        "randomizedPlaceholder": secret.random.is_some(),
        "placeholder": secret.placeholder(),
    })
}
