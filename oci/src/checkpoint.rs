//! `checkpoint`. The container ends only once its snapshot is on the disk, and no failure ends it.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use ravelin_sandbox::{Client, Frozen};
use ravelin_spec::failure::{Attempt, Cause, Failure, Result};

use crate::image::{ImageOptions, refuse_flags};
use crate::job::not_running;
use crate::lifecycle;
use crate::runtime::Runtime;
use crate::store::{Container, Status};

/// How long a container that has been saved gets to send the last of its output.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct CheckpointOptions {
    #[command(flatten)]
    image: ImageOptions,

    /// Let the container go on, and do not delete it
    #[arg(long)]
    leave_running: bool,

    #[arg(long, hide = true)]
    pre_dump: bool,

    #[arg(long, hide = true)]
    parent_path: Option<PathBuf>,

    #[arg(long, hide = true)]
    page_server: Option<String>,

    #[arg(long, hide = true, allow_negative_numbers = true, default_value = "-1")]
    status_fd: i32,

    id: String,
}

impl CheckpointOptions {
    fn check_flags(&self) -> Result<()> {
        let whole = "Ravelin makes only whole checkpoints; use --leave-running";
        self.image.check_flags()?;
        refuse_flags([
            ("--pre-dump", self.pre_dump, whole),
            ("--parent-path", self.parent_path.is_some(), whole),
            ("--page-server", self.page_server.is_some(), "Ravelin writes only to --image-path"),
            ("--status-fd", self.status_fd != -1, "Ravelin has no --lazy-pages"),
        ])
    }
}

pub fn checkpoint(runtime: &Runtime, options: &CheckpointOptions) -> Result<u8> {
    options.image.with_log("dump.log", || {
        options.check_flags()?;
        let container = runtime.store.lock(&options.id)?;
        container.expect("checkpoint", &[Status::Running, Status::Paused])?;
        if container.record.pod.is_some() {
            return Err(Failure::new(format_args!(
                "cannot checkpoint container {}: it shares its kernel with the rest of its pod",
                options.id
            )));
        }
        // The Sentry is in the cgroup too. It keeps the guest paused while the cgroup is thawed.
        let record = &container.record;
        let paused = record.cgroup.as_ref().filter(|_| record.stage == Status::Paused);
        paused.iter().try_for_each(|cgroup| cgroup.thaw())?;
        match save(&container, &options.image) {
            Ok(frozen) if !options.leave_running => {
                frozen.end();
                record.alive().map(|supervisor| supervisor.ends_within(GRACE));
                lifecycle::destroy(&runtime.store, container).map(|()| 0)
            }
            saved => {
                let frozen_again = paused.iter().try_for_each(|cgroup| cgroup.freeze());
                saved.and(frozen_again).map(|()| 0)
            }
        }
    })
}

fn save(container: &Container, image: &ImageOptions) -> Result<Frozen> {
    let socket = container.connect()?.as_fd().try_clone_to_owned().to("reach the container")?;
    let (client, mut draft) = (Client::from(socket), image.draft(&container.config()?)?);
    if let Some(limit) = container.record.limits.memory.filter(|_| image.is_in_memory()) {
        check_room(&client, limit)?;
    }
    let frozen = client.save(&mut draft, false).map_err(|failure| match failure.cause {
        Cause::Ended => not_running("checkpoint"),
        _ => failure,
    })?;
    image.publish(draft).map(|()| frozen)
}

/// The Sentry writes the snapshot, so the host charges one in a tmpfs to the container, and would kill
/// the guest to make room for it.
fn check_room(client: &Client, limit: u64) -> Result<()> {
    /// For Ravelin's own processes, and the host's page tables.
    const MARGIN: u64 = 16 << 20;
    match client.usage() {
        Some(usage) if usage.memory_used <= limit.saturating_sub(MARGIN) / 2 => Ok(()),
        _ => Err(Failure::new(
            "cannot checkpoint to a tmpfs: the copy may not fit within the container's memory limit; \
             use an --image-path on a disk",
        )),
    }
}
