//! The state of a running server.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use ravelin_spec::{Isolation, Spec, StoredFolder};
use tokio::sync::{Semaphore, watch};

use crate::catalog::Status;
use crate::cluster::Cluster;
use crate::config::Config;
use crate::error::{Error, Kind, Result};
use crate::interpreter;
use crate::metrics::Metrics;
use crate::options::Options;
use crate::room::Room;
use crate::sandbox::{End, Registry, Sandbox};
use crate::snapshots::untagged;
use crate::starter::Starter;
use crate::store::{self, Payer, Store};
use crate::template::{Template, Templates};
use crate::tenant::{Grant, Keys, Tenant, Tenants};
use crate::visits::Visits;

pub const KEY_VARIABLE: &str = "RAVELIN_API_KEY";

/// What all requests share.
pub struct Server {
    pub options: Options,
    pub isolation: Isolation,
    pub address: SocketAddr,
    pub keys: Keys,
    pub tenants: Tenants,
    pub templates: Templates,
    /// A build holds one while it runs.
    pub build_turns: Semaphore,
    pub sandboxes: Registry,
    /// Missing if the server's user has no folder to write in.
    pub store: Option<Arc<Store>>,
    /// Present if the server is one of several replicas.
    pub cluster: Option<Cluster>,
    pub requests: Visits,
    /// Once it is true, clients can finish their requests, but begin no more.
    pub is_closing: watch::Sender<bool>,
    pub room: Room,
    pub metrics: Metrics,
}

impl Server {
    pub fn require_store(&self) -> Result<&Arc<Store>> {
        self.store.as_ref().ok_or_else(store::missing)
    }

    /// The tenant with its things as they are now, also after changes by other replicas.
    pub fn tenant(&self, name: &str) -> Result<Arc<Tenant>> {
        let tenant = self.tenants.open(name, self.store.as_ref());
        let tenant = tenant.map_err(|it| Kind::Internal.because(it.message))?;
        tenant.refresh().map(|()| tenant)
    }

    /// A tenant that has been taken out of the file of keys may have nothing new.
    pub fn grant(&self, tenant: &Tenant) -> Arc<Grant> {
        let nothing = || Grant { templates: Some(Vec::new()), ..Grant::default() }.into();
        self.keys.grant(&tenant.name).unwrap_or_else(nothing)
    }

    pub fn payer(&self, sandbox: &Sandbox) -> Payer {
        let (sandbox_id, tenant) = (sandbox.id.clone(), sandbox.tenant.name.clone());
        Payer { sandbox_id, tenant, most: self.grant(&sandbox.tenant).max_saved }
    }

    /// Counts a new sandbox against the limits, or gives the one that an earlier try of the same request
    /// has made. Its lifecycle task must follow, or else [`Self::withdraw`].
    pub async fn admit(&self, new: &Arc<Sandbox>) -> Result<Option<Arc<Sandbox>>> {
        let quota = self.grant(&new.tenant).max_sandboxes.filter(|_| !new.is_internal);
        self.sandboxes.make_room(new, quota).await;
        match self.cluster.as_ref().filter(|_| !new.is_internal) {
            Some(cluster) => cluster.admit(&self.sandboxes, new, quota),
            None => self.sandboxes.admit(new, quota),
        }
    }

    /// Nothing is left of the sandbox in this server.
    pub fn withdraw(&self, sandbox: &Sandbox, end: End) {
        if let Some(cluster) = self.cluster.as_ref().filter(|_| !sandbox.is_internal) {
            cluster.let_go(&sandbox.id, end == End::Parked);
        }
        self.sandboxes.withdraw(sandbox, end);
    }

    /// The names of the operator's templates that `tenant` may use.
    pub fn template_names(&self, tenant: &Tenant) -> Result<BTreeSet<String>> {
        let grant = self.grant(tenant);
        Ok(self.templates.names()?.into_iter().filter(|it| grant.allows(it)).collect())
    }

    /// Fails unless `tenant` may use the operator's template `policy`.
    pub fn check_allowed(&self, tenant: &Tenant, policy: &str) -> Result<()> {
        match self.grant(tenant).allows(policy) {
            true => Ok(()),
            false => Kind::Denied.fail(format!("this key may not use the template '{policy}'")),
        }
    }

    /// One of the operator's templates, as its file is now.
    pub fn template(&self, name: &str) -> Result<Arc<Template>> {
        self.load(name)?
            .ok_or_else(|| Kind::Missing.because(format!("template '{name}' not found")))
    }

    /// The policy that a sandbox with `config` would get now.
    pub fn policy_of(&self, config: &Config) -> Result<Arc<Template>> {
        let template = self.template(config.policy())?;
        template.check_file(config.policy_file.as_deref())?;
        Ok(template)
    }

    /// Brings `config` under its policy as that is now, for a new sandbox.
    pub fn apply_policy(&self, tenant: &Tenant, config: &mut Config) -> Result<Arc<Template>> {
        self.check_allowed(tenant, config.policy())?;
        let template = self.policy_of(config).map_err(|error| {
            let name = &config.template;
            error.kind.because(format!("'{name}' has lost its policy: {}", error.message))
        })?;
        self.spec(tenant, &template, config)?;
        (config.lifetime, config.policy_file) = (template.lifetime(), template.file.clone());
        Ok(template)
    }

    /// A file that cannot be used is not the client's fault.
    fn load(&self, name: &str) -> Result<Option<Arc<Template>>> {
        self.templates.load(name).map_err(|it| Kind::Internal.because(it.message))
    }

    /// One of the operator's templates, if there is one of that name that `tenant` may use.
    pub fn offered(&self, tenant: &Tenant, name: &str) -> Result<Option<Arc<Template>>> {
        if self.grant(tenant).allows(name) { self.load(name) } else { Ok(None) }
    }

    /// That of the operator's template or of the build that `reference` stands for.
    pub fn starter(&self, tenant: &Tenant, reference: &str) -> Result<Option<Arc<Starter>>> {
        let own = self.offered(tenant, reference.strip_suffix(":default").unwrap_or(reference))?;
        let built = || tenant.catalog.find(|it| it.answers_to(reference))?.starter;
        Ok(own.map(|it| it.starter.clone()).or_else(built))
    }

    pub fn no_template(&self, tenant: &Tenant, name: &str) -> Error {
        let names = &self.template_names(tenant).unwrap_or_default() | &tenant.catalog.names();
        let builds = tenant.catalog.builds_of(untagged(name));
        let tags = builds.iter().filter(|it| it.starter.is_some()).flat_map(|it| it.tags.keys());
        let tags = Vec::from_iter(BTreeSet::from_iter(tags.map(String::as_str))).join(", ");
        let advice = match builds.last().map(|it| it.status) {
            _ if name == interpreter::TEMPLATE => interpreter::ADVICE.into(),
            _ if !tags.is_empty() => format!("it has the tags {tags}"),
            Some(Status::Ready) => "none of its builds has a tag".into(),
            Some(Status::Error) => "its last build has failed".into(),
            Some(Status::Waiting | Status::Building) => "its build has not finished".into(),
            None => format!("this server has {}", Vec::from_iter(names).join(", ")),
        };
        Kind::Missing.because(format!("template '{name:.100}' not found; {advice}"))
    }

    /// What a sandbox with `config` gets under `template`.
    pub fn spec(&self, tenant: &Tenant, template: &Template, config: &Config) -> Result<Spec> {
        template.check_file(config.policy_file.as_deref())?;
        let (mut spec, mut folders) = (template.spec(config), Vec::new());
        if !config.volumes.is_empty() && !template.allows_volumes() {
            let name = &template.name;
            return Kind::Invalid
                .fail(format!("the template '{name}' allows no volumes; set allow-volumes in it"));
        }
        for mount in &config.volumes {
            let deleted = |_| {
                Kind::Conflict.because(format!(
                    "the volume '{}' has been deleted; mount another at {}",
                    mount.name, mount.path
                ))
            };
            let host = tenant.volumes()?.require(&mount.id).map_err(deleted)?.files.clone().into();
            folders.push(StoredFolder { host, guest: mount.path.clone(), is_writable: true });
        }
        template.check_folders(&folders)?;
        if let Some(service) = &mut spec.service {
            service.address = Some(self.address);
            service.folders.append(&mut folders);
        }
        Ok(Spec { isolation: self.isolation.clone().over(spec.isolation), ..spec })
    }
}
