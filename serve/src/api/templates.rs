//! The routes that list, tag and delete templates. A template's id is its name.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use hyper::StatusCode;
use ravelin_spec::Limit;
use serde::Deserialize;
use serde_json::{Value, json};

use super::builds::{MOST_TAGS, check_tags};
use super::list::{PAGE, page};
use super::view::{self, AGENT_VERSION, merge};
use crate::catalog::{Build, Status, move_tags};
use crate::config::Config;
use crate::error::{Kind, Result};
use crate::http::{self, Query, Response};
use crate::server::Server;
use crate::snapshots::untagged;
use crate::starter::Recipe;
use crate::tenant::Tenant;

/// A template or a build as JSON, with its place in a list.
struct Item {
    key: (DateTime<Utc>, String),
    shown: Value,
}

fn list_of(items: impl Iterator<Item = Item>, query: &Query) -> Result<Response> {
    let items = items.map(Arc::new).collect();
    page(
        items,
        query,
        PAGE,
        false,
        |it| (it.key.0.timestamp_micros(), &it.key.1),
        |it| it.shown.clone(),
    )
}

/// The limits of its sandboxes. Zero stands for none.
fn size(server: &Server, recipe: &Recipe) -> Value {
    let mut config = Config::default();
    recipe.complete(&mut config);
    let limits = server
        .templates
        .known(&recipe.policy)
        .map(|it| it.spec(&config).limits)
        .unwrap_or_default();
    let megabytes = |limit| if let Some(Limit::At(bytes)) = limit { bytes >> 20 } else { 0 };
    json!({
        "cpuCount": limits.cpus.unwrap_or_default().ceil() as u32,
        "memoryMB": megabytes(limits.memory),
        "diskSizeMB": megabytes(limits.disk),
        "envdVersion": AGENT_VERSION,
    })
}

fn show_build(server: &Server, build: &Build) -> Value {
    let mut shown = json!({
        "buildID": build.id,
        "status": build.status,
        "createdAt": build.created_at,
        "updatedAt": build.updated_at,
        "tags": Vec::from_iter(build.tags.keys()),
    });
    if matches!(build.status, Status::Ready | Status::Error) {
        shown["finishedAt"] = json!(build.updated_at);
    }
    merge(shown, size(server, &build.recipe))
}

fn describe(server: &Server, tenant: &Tenant, name: &str) -> Result<Item> {
    let (own, builds) = (server.offered(tenant, name)?, tenant.catalog.builds_of(name));
    let starters = builds.iter().flat_map(|it| &it.starter).chain(own.iter().map(|it| &it.starter));
    let uses = Vec::from_iter(starters.map(|it| it.uses(&tenant.name)));
    let default = builds.iter().find(|it| it.answers_to(name));
    let (created_at, updated_at, id, status, recipe) = match (&own, default.or(builds.last())) {
        (Some(own), _) => (own.loaded_at, own.loaded_at, "", Status::Ready, &own.starter.recipe),
        (_, Some(it)) => (builds[0].created_at, it.updated_at, &*it.id, it.status, &it.recipe),
        _ => return Err(server.no_template(tenant, name)),
    };
    let mut shown = json!({
        "templateID": name,
        "names": [name],
        "aliases": [name],
        "public": false,
        "isDefault": own.is_some(),
        "createdAt": created_at,
        "updatedAt": updated_at,
        "createdBy": null,
        "spawnCount": uses.iter().map(|it| it.0).sum::<u64>(),
        "lastSpawnedAt": uses.iter().flat_map(|it| it.1).max(),
        "buildID": id,
        "buildCount": builds.len(),
        "buildStatus": status,
    });
    if let Some(build) = default {
        shown["defaultBuild"] = show_build(server, build);
    }
    Ok(Item { key: (created_at, name.into()), shown: merge(shown, size(server, recipe)) })
}

/// A file that cannot be used is left out.
pub fn list(server: &Server, tenant: &Tenant, query: &Query) -> Result<Response> {
    let names = &server.template_names(tenant)? | &tenant.catalog.names();
    list_of(names.iter().filter_map(|name| describe(server, tenant, name).ok()), query)
}

pub fn get(server: &Server, tenant: &Tenant, name: &str) -> Result<Response> {
    Ok(http::json(StatusCode::OK, &describe(server, tenant, name)?.shown))
}

pub fn alias(server: &Server, tenant: &Tenant, name: &str) -> Result<Response> {
    let is_built = || {
        !name.contains(':')
            && tenant.catalog.find(|it| it.name == name && it.starter.is_some()).is_some()
    };
    match server.starter(tenant, name)?.is_some()
        || is_built()
        || tenant.snapshots.find(name).is_some()
    {
        true => Ok(http::json(StatusCode::OK, &view::alias(name))),
        false => Err(server.no_template(tenant, name)),
    }
}

/// An operator's template has none.
fn builds_of(server: &Server, tenant: &Tenant, name: &str) -> Result<Vec<Build>> {
    let builds = tenant.catalog.builds_of(name);
    if builds.is_empty() && !(server.templates.has(name) && server.grant(tenant).allows(name)) {
        Err(server.no_template(tenant, name))
    } else {
        Ok(builds)
    }
}

pub fn list_builds(
    server: &Server,
    tenant: &Tenant,
    name: &str,
    query: &Query,
) -> Result<Response> {
    let among = |filter, has: &dyn Fn(&str) -> bool| {
        query.get(filter).is_none_or(|it| it.split(',').any(has))
    };
    let builds = builds_of(server, tenant, name)?.into_iter().filter(|build| {
        among("statuses", &|it| json!(build.status) == it)
            && among("tags", &|it| build.tags.contains_key(it))
    });
    list_of(
        builds.map(|it| Item { shown: show_build(server, &it), key: (it.created_at, it.id) }),
        query,
    )
}

pub fn list_tags(server: &Server, tenant: &Tenant, name: &str) -> Result<Response> {
    let mut found = Vec::new();
    for build in builds_of(server, tenant, name)?.iter().filter(|it| it.starter.is_some()) {
        found.extend(
            build
                .tags
                .iter()
                .map(|(tag, at)| json!({ "tag": tag, "buildID": build.id, "createdAt": at })),
        );
    }
    Ok(http::json(StatusCode::OK, &found.into()))
}

#[derive(Deserialize)]
pub struct Tags {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

fn refuse_operators(server: &Server, name: &str) -> Result<()> {
    match server.templates.has(untagged(name)) {
        true => Kind::Denied
            .fail(format!("'{name}' is a template of the server, which clients cannot change")),
        false => Ok(()),
    }
}

pub fn assign_tags(
    server: &Server,
    tenant: &Tenant,
    Tags { target, tags }: Tags,
) -> Result<Response> {
    refuse_operators(server, &target)?;
    // The SDK also lets a tag be written as `NAME:TAG`.
    let prefix = format!("{}:", untagged(&target));
    let tags =
        Vec::from_iter(tags.iter().map(|it| it.strip_prefix(&prefix).unwrap_or(it).to_owned()));
    check_tags(&tags)?;
    let missing = server.no_template(tenant, &target);
    tenant.change_builds(|builds| {
        let index = builds.iter().position(|it| it.answers_to(&target)).ok_or(missing)?;
        move_tags(builds, index, &tags);
        if builds[index].tags.len() > MOST_TAGS {
            return Kind::Invalid.fail(format!("a build has at most {MOST_TAGS} tags"));
        }
        Ok(http::json(StatusCode::CREATED, &json!({ "buildID": builds[index].id, "tags": tags })))
    })
}

pub fn remove_tags(
    server: &Server,
    tenant: &Tenant,
    Tags { target, tags }: Tags,
) -> Result<Response> {
    refuse_operators(server, &target)?;
    builds_of(server, tenant, &target)?;
    tenant.change_builds(|builds| {
        for build in builds.iter_mut().filter(|it| it.name == target && it.status == Status::Ready)
        {
            build.tags.retain(|tag, _| !tags.contains(tag));
        }
        Ok(http::no_content())
    })
}

/// Deletes a built template with all of its builds, or else a snapshot, even if a policy file has
/// taken its name since. Their sandboxes go on.
pub fn delete(server: &Server, tenant: &Tenant, name: &str) -> Result<Response> {
    if tenant.catalog.builds_of(name).is_empty() {
        if tenant.change(|| Ok(tenant.snapshots.delete(name)))? {
            return Ok(http::no_content());
        }
        refuse_operators(server, name)?;
        return Kind::Missing.fail(format!("template or snapshot '{name:.200}' not found"));
    }
    tenant.change_builds(|builds| {
        builds.extract_if(.., |it| it.name == name).for_each(|it| it.cancel.cancel());
        Ok(http::no_content())
    })
}
