//! Containers that join a pod. Each has a [`Server`] of its own, on the thread of the call that added it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ravelin_abi::Errno;
use ravelin_control::Join;
use ravelin_sentry::pod::ContainerConfig;
use ravelin_spec::ResolvedSpec;
use ravelin_spec::failure::{Attempt, Cause};
use ravelin_wire::{frame, receive_files};

use super::jobs::Jobs;
use super::{MAX_REQUEST, Outcome, Requests, Server, reply};
use crate::proxies::launcher::LauncherClient;

impl Server {
    /// Serves a `Request::Join`. Returns when the container has ended.
    pub(super) fn serve_container(&self, call: File) {
        let (server, spec, requests) = match self.add_container(&call) {
            Ok(added) => added,
            Err(failure) => return reply(&call, Outcome::<()>::Err(failure)),
        };
        let mounted = server.set_up(server.main().kernel_task(), &spec, None);
        server.booted.get_or_init(|| ());
        reply(&call, mounted.clone());
        drop((call, spec));
        if mounted.is_err() {
            // The launcher may still be busy with the template. It hangs up once it has heard.
            requests.receive();
        } else if let Err(failure) = server.serve(&requests) {
            tracing::warn!("a container of the pod has failed: {}", failure.message);
        }
        server.jobs.end_container();
        server.jobs.container().inspect(|it| self.kernel.remove_container(it));
    }

    /// Also makes the first reply.
    fn add_container(&self, call: &File) -> Outcome<(Arc<Self>, ResolvedSpec, Requests)> {
        let action = "add the container to its pod";
        // The host drops the descriptors for which the Sentry has no room.
        let sockets = <[OwnedFd; 3]>::try_from(receive_files(call).to(action)?);
        let [gofer, requests, launcher] = sockets.or(Err(Errno::EMFILE)).to(action)?;
        let Join { id, sharing, limits, owner, setup } =
            frame::read(call, MAX_REQUEST).to(action)?;
        let spec = setup.into_spec(sharing.pid.is_none());
        let config = ContainerConfig {
            id,
            gofer: ravelin_gofer::Client::new(gofer, owner),
            sockets: Arc::new(LauncherClient::of_container(launcher.into())),
            sharing,
            hostname: spec.hostname.clone().into(),
            limits,
        };
        self.booted.wait();
        let (main, template) = match self.kernel.add_container(config) {
            Err(Errno::ESRCH | Errno::ENOMEM) if sharing.pid.is_some() => Err(Cause::Missing.because(
                "cannot join the namespaces in linux.namespaces: no running container of the pod has them",
            )),
            added => added.to(action),
        }?;
        self.watch_for_kills();
        reply(call, Ok(template.0));
        let server = Self::new(self.kernel.clone(), &spec, Jobs::new(Some(main)), None);
        Ok((server, spec, requests.into()))
    }
}
