//! The page at `/metrics`.

use crate::error::Result;
use crate::metrics::Page;
use crate::server::Server;
use crate::sync::lock;
use crate::tenant::Tenant;

/// What `reader` may know: the figures of the whole server, or else only its own.
pub fn render(server: &Server, reader: &Tenant) -> Result<String> {
    let (grant, mut page) = (server.grant(reader), Page::default());
    let only = (!grant.sees_server).then_some(&*reader.name);
    let is_shown = |tenant: &Tenant| only.is_none_or(|name| name == tenant.name);
    let mut sandboxes = server.sandboxes.alive();
    sandboxes.retain(|it| is_shown(&it.tenant));
    let paused = sandboxes.iter().filter(|it| it.state().is_paused()).count();
    let commands: usize = sandboxes.iter().map(|it| lock(&it.processes).len()).sum();
    let tenants = server.tenants.all().into_iter().filter(|it| is_shown(it));

    page.family("sandboxes", "gauge", "Sandboxes that are alive.");
    page.sample("{state=\"running\"}", sandboxes.len() - paused);
    page.sample("{state=\"paused\"}", paused);
    page.family("sandboxes_max", "gauge", "The most sandboxes at once.");
    page.sample("", only.and(grant.max_sandboxes).unwrap_or(server.sandboxes.most));
    page.family("snapshots", "gauge", "Snapshots that are kept.");
    page.sample("", tenants.map(|it| it.snapshots.count()).sum::<usize>());
    page.family("saved_bytes", "gauge", "The disk that paused sandboxes and snapshots take.");
    page.sample("", server.store.as_ref().map_or(Ok(0), |it| it.used(only))?);
    page.family("saved_bytes_max", "gauge", "The most disk that they may take.");
    page.sample("", only.and(grant.max_saved).unwrap_or(server.options.max_saved));
    page.family("commands", "gauge", "Commands and terminals that are running.");
    page.sample("", commands);
    if grant.sees_server {
        let help = "The share of the room for sandboxes that is taken. At 1 there is none left.";
        page.family("load", "gauge", help);
        page.sample("", server.room.load(&server.sandboxes));
        server.metrics.render(&mut page);
    }
    Ok(page.text)
}
