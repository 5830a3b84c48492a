//! The routes that make, list and delete volumes, and the mounts that `create` asks for.

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::config::{VolumeMount, clean_path};
use crate::error::{Kind, Result};
use crate::http::{self, Response};
use crate::server::Server;
use crate::tenant::Tenant;
use crate::volumes::{FILES, Volume};

const MOST_MOUNTS: usize = 32;

#[derive(Deserialize)]
pub struct NewVolume {
    name: String,
}

#[derive(Deserialize)]
pub struct MountRequest {
    name: String,
    path: String,
}

/// Without a domain, a client that lacks `E2B_VOLUME_API_URL` would send the token and files to E2B.
fn with_token(server: &Server, volume: &Volume) -> Value {
    let (token, domain) = (volume.token.reveal(), server.options.domain(server.address));
    json!({ "volumeID": volume.id, "name": volume.name, "token": token, "domain": domain })
}

pub fn create(server: &Server, tenant: &Tenant, NewVolume { name }: NewVolume) -> Result<Response> {
    let most = server.grant(tenant).max_volumes;
    let volume = tenant.change(|| tenant.volumes()?.create(name, most))?;
    Ok(http::json(StatusCode::CREATED, &with_token(server, &volume)))
}

pub fn get(server: &Server, tenant: &Tenant, id: &str) -> Result<Response> {
    Ok(http::json(StatusCode::OK, &with_token(server, &*tenant.volumes()?.require(id)?)))
}

pub fn list(tenant: &Tenant) -> Result<Response> {
    let all =
        tenant.volumes()?.all().into_iter().map(|it| json!({ "volumeID": it.id, "name": it.name }));
    Ok(http::json(StatusCode::OK, &all.collect()))
}

pub fn delete(server: &Server, tenant: &Tenant, id: &str) -> Result<Response> {
    let check_unused = || {
        let user = match &server.cluster {
            Some(cluster) => cluster.user_of_volume(id)?,
            None => {
                let mut all = server.sandboxes.of(tenant).into_iter();
                all.find(|it| it.config.volumes.iter().any(|it| it.id == id))
                    .map(|it| it.id.clone())
            }
        };
        user.map_or(Ok(()), |user| {
            Kind::Conflict.fail(format!("sandbox {user} has mounted the volume; kill it first"))
        })
    };
    let volumes = tenant.volumes()?;
    let deleted = tenant.change(|| volumes.delete(id, check_unused))?;
    block_in_place(|| deleted.remove_files());
    Ok(http::no_content())
}

/// Fails if one of `mounts` is `why` a sandbox did not start. Only its kernel can tell whether a path
/// will do, and that names the volume by its place in the store.
pub fn check_mounted(mounts: &[VolumeMount], why: &str) -> Result<()> {
    for VolumeMount { id, name, .. } in mounts {
        if let Some((_, cause)) = why.split_once(&format!("{id}/{FILES} at ")) {
            return Kind::Invalid.fail(format!("cannot mount the volume '{name}' at {cause}"));
        }
    }
    Ok(())
}

pub fn mounts(tenant: &Tenant, asked: Vec<MountRequest>) -> Result<Vec<VolumeMount>> {
    if asked.len() > MOST_MOUNTS {
        return Kind::Invalid.fail(format!("a sandbox may mount at most {MOST_MOUNTS} volumes"));
    }
    let mount = |MountRequest { name, path }| {
        let Some(volume) = tenant.volumes()?.all().into_iter().find(|it| it.name == name) else {
            return Kind::Invalid.fail(format!("there is no volume '{name:.100}'"));
        };
        if !path.starts_with('/') || path.contains('\0') || path.len() > 1024 {
            return Kind::Invalid
                .fail("a volume's path must be absolute, and have at most 1024 bytes");
        }
        Ok(VolumeMount { id: volume.id.clone(), name, path: clean_path(&path) })
    };
    asked.into_iter().map(mount).collect()
}
