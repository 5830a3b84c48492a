//! The process that represents a container on the host: its sandbox's launcher.

use std::os::fd::{AsFd, OwnedFd};

use oci_spec::runtime::LinuxNamespaceType;
use ravelin_host::signals::Signals;
use ravelin_sandbox::{Foreground, Joining, Restoring, Stage};
use ravelin_spec::ResolvedSpec;
use ravelin_spec::failure::{Attempt, Failure, Result};
use ravelin_wire::Channel;
use serde::{Deserialize, Serialize};

use crate::bundle::{Config, Point};
use crate::job::{JobOptions, open_terminal};
use crate::pod::Pod;
use crate::store::Record;
use crate::{hooks, isolate, mount_points, process, resources, view};

/// How far the supervisor has come.
#[derive(Serialize, Deserialize)]
pub enum Step {
    HasUserNamespace,
    HasNamespaces,
    /// This process, from which a pod's Sentry will fork the container's stubs, belongs in its cgroup.
    HasTemplate(i32),
    /// With the id of the Sentry's process.
    Ready(i32),
    Failed(Failure),
}

pub struct Supervisor<'a> {
    pub job: &'a JobOptions,
    pub no_pivot: bool,
    pub config: &'a Config,
    pub record: &'a Record,
    /// The socket to `create`, which answers each step with the supervisor's id as the host sees it.
    pub creator: Channel<Step, i32>,
}

impl Supervisor<'_> {
    /// Gives the exit status. `files` are the command's descriptors from 3 on, and later commands
    /// connect to `listener`.
    pub fn run(
        self,
        spec: ResolvedSpec,
        pod: Option<Pod>,
        files: Vec<OwnedFd>,
        listener: OwnedFd,
    ) -> u8 {
        let own = [listener.as_fd(), self.creator.as_fd()];
        let own = own.into_iter().chain(pod.as_ref().map(|it| it.control.as_fd()));
        let closed = process::close_inherited(own, &files);
        match closed.to("close inherited descriptors").and_then(|()| self.set_up(spec, pod, files))
        {
            Ok(mut sandbox) => {
                drop(self);
                sandbox.listen(listener);
                sandbox.finish().unwrap_or_else(ravelin_spec::report)
            }
            Err(failure) => {
                self.creator.offer(&Step::Failed(failure.shortened()));
                Failure::OURS
            }
        }
    }

    /// Gives a sandbox whose command waits to be started, or a restored one that runs already.
    fn set_up(
        &self,
        mut spec: ResolvedSpec,
        pod: Option<Pod>,
        files: Vec<OwnedFd>,
    ) -> Result<Foreground> {
        let (config, signals) = (self.config, Signals::catch()?);
        let record = self.record.supervised_by(self.wait_for_creator()?);
        // In a user namespace, this process may lose the right to read the snapshot.
        let snapshot = spec.restore.is_some().then(|| Restoring::open(&mut spec)).transpose()?;
        let terminal = open_terminal(config.process()?, self.job.console_socket.as_deref())?;
        if terminal.is_none() {
            rustix::process::setsid().to("start a session")?;
        }
        isolate::enter(config, || self.step(Step::HasUserNamespace))?;
        self.step(Step::HasNamespaces)?;
        hooks::run(Point::CreateContainer, config, &record)?;
        isolate::inherit_from_namespaces(&mut spec);
        let volumes = mount_points::settle(&mut spec)?;
        let has_view = config.namespace(LinuxNamespaceType::Mount).is_some();
        let title = spec.command.args.clone();

        // The gofers and the Sentry keep this title.
        process::take_title(&[b"ravelin".into()]);
        // They would also keep what it took to read the configuration.
        ravelin_host::release_free_memory();
        let limits = resources::first_limits(config);
        let mut sandbox = match (snapshot, pod) {
            (Some(snapshot), _) => {
                Foreground::restore(spec, snapshot, limits, signals, terminal, files)?
            }
            (None, Some(Pod { control: pod, sentry, sharing, .. })) => {
                let unknown =
                    || Failure::new("cannot join the pod: /proc does not show this process");
                let id = record.supervisor.ok_or_else(unknown)?.container_id();
                let joining = Joining { pod, sentry: sentry.pid, id, sharing, limits };
                let adopt = |template| self.step(Step::HasTemplate(template));
                Foreground::join(spec, (joining, adopt), signals, terminal, files)?
            }
            (None, None) => Foreground::start(spec, signals, terminal, files)?,
        };
        process::take_title(&title);
        if has_view {
            view::enter(&volumes, self.no_pivot)
                .to("make the mount namespace in linux.namespaces")?;
        }
        match sandbox.wait() {
            Stage::Held | Stage::Started => sandbox.protect_from_oom(),
            Stage::Ended(Err(failure)) => return Err(failure),
            _ => return Err(Failure::new("the container ended while it was being set up")),
        }
        self.step(Step::Ready(sandbox.sentry_id())).map(|()| sandbox)
    }

    fn step(&self, step: Step) -> Result<()> {
        self.creator.offer(&step);
        self.wait_for_creator().map(drop)
    }

    fn wait_for_creator(&self) -> Result<i32> {
        self.creator.receive().ok_or_else(|| Failure::new("create has gone"))
    }
}
