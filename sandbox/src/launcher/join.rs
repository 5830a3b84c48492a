//! Starts a container in a pod that is running: its launcher has a gofer, and uses the pod's Sentry.
//!
//! This process must be in the pid namespace that `/proc` shows, where its gofer can name the Sentry.

use std::os::fd::AsFd;

use ravelin_control::{Call, Control, Join, Request, Setup};
use ravelin_host::{channel, socket_pair};
use ravelin_sentry::GroupLimits;
use ravelin_sentry::pod::{ContainerId, Sharing};
use ravelin_spec::failure::{Attempt, Failure, Result};
use ravelin_spec::{Limits, ResolvedSpec};
use ravelin_wire::send_files;

use super::{Launcher, LimitMonitor, NamedSockets, Processes};
use crate::gofers::files;

/// A pod, and how a container is to join it.
pub struct Joining {
    /// The control socket of the pod's first container.
    pub pod: Control,
    /// The id of the pod's Sentry on the host.
    pub sentry: i32,
    /// No other container of the pod may have it.
    pub id: ContainerId,
    /// The namespaces that it shares.
    pub sharing: Sharing,
    /// What its guest is shown at first.
    pub limits: GroupLimits,
}

/// A container that ends with its pod counts as killed.
pub(super) fn pod_has_ended() -> Failure {
    Failure { status: 128 + libc::SIGKILL as u8, ..Failure::new("the pod's Sentry has ended") }
}

impl Launcher {
    /// Returns once the container's files are mounted. Before any stub of the container exists, `adopt`
    /// gets the host's id of the template from which all of them will be forked.
    pub fn join(
        spec: &ResolvedSpec,
        Joining { pod, sentry, id, sharing, limits }: Joining,
        adopt: impl FnOnce(i32) -> Result<()>,
    ) -> Result<Self> {
        ravelin_host::raise_descriptor_limit();
        let (gofer_socket, served) = socket_pair()?;
        let (control, requests) = socket_pair()?;
        let (questions, asking) = channel()?;
        let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let setup = Setup::of(spec).to("describe the container's mounts")?;
        let mut call = Call::new(Request::Join).to("join the pod")?;
        send_files(&call, &[gofer_socket.as_fd(), requests.as_fd(), asking.as_fd()])
            .to("join the pod")?;
        drop((gofer_socket, requests, asking));
        call.queue(&Join { id, sharing, limits, owner, setup });
        let mut call = call.submit(&pod).map_err(|_| pod_has_ended())?;

        // The files in a container's memory are the pod's gofer's to make.
        let policy = ravelin_gofer::Policy { sentry: Some(sentry), spill: None, ..spec.policy() };
        let named_sockets = NamedSockets::open(&policy.grants)?;
        let (rename_helper, way_to_helper) = files::start_rename_helper(&policy)?.unzip();
        let gofer = ("gofer", files::start(&policy, served, way_to_helper)?);
        let rename_helper = rename_helper.map(|it| ("rename helper", it));
        let helpers = Vec::from_iter([gofer].into_iter().chain(rename_helper));
        let mut processes = Processes::new(sentry, helpers.iter().map(|it| it.1.pid()).collect());

        let template = call.reply().map_err(|_| pod_has_ended())??;
        adopt(processes.adopt_template(template)?)?;
        call.reply::<()>().map_err(|_| pod_has_ended())??;
        Ok(Self {
            sentry: None,
            _orphans: None,
            helpers,
            questions: Some(questions),
            failure: None,
            processes,
            named_sockets,
            approvals: None,
            control: Control::from(control).into(),
            clients: Default::default(),
            limits: LimitMonitor::new(Limits::NONE, None),
            audit: None,
            changes: None,
            _snapshot: None,
            _image: None,
        })
    }
}
