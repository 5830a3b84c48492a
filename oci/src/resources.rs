//! A container's limits and what it uses: `linux.resources`, `update` and `events`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use oci_spec::runtime::LinuxResources;
use ravelin_control::Request;
use ravelin_sentry::GroupLimits;
use ravelin_spec::failure::{Failure, Result};
use ravelin_spec::{print, quantity};
use serde_json::{Value, json};

use super::bundle::{self, Config};
use super::store::{Container, Status};
use crate::pod;
use crate::runtime::Runtime;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct UpdateOptions {
    /// Take all from FILE, which is like `linux.resources` in config.json, or from - for standard input
    #[arg(long, short, value_name = "FILE")]
    resources: Option<PathBuf>,
    /// The limit on memory, such as 512M, or -1 for none
    #[arg(long, value_parser = parse_size)]
    memory: Option<i64>,
    /// The memory that it keeps when the host is short
    #[arg(long, value_parser = parse_size)]
    memory_reservation: Option<i64>,
    /// The limit on memory and swap together
    #[arg(long, value_parser = parse_size)]
    memory_swap: Option<i64>,
    /// Microseconds of processor time in each period
    #[arg(long)]
    cpu_quota: Option<i64>,
    /// That period, in microseconds
    #[arg(long)]
    cpu_period: Option<u64>,
    /// Its weight against other containers
    #[arg(long)]
    cpu_share: Option<u64>,
    /// Microseconds of real-time scheduling in each period
    #[arg(long)]
    cpu_rt_runtime: Option<i64>,
    /// That period, in microseconds
    #[arg(long)]
    cpu_rt_period: Option<u64>,
    /// The processors that it may use
    #[arg(long)]
    cpuset_cpus: Option<String>,
    /// The memory nodes that it may use
    #[arg(long)]
    cpuset_mems: Option<String>,
    /// Its weight for disks, from 10 to 1000
    #[arg(long)]
    blkio_weight: Option<u16>,
    /// The most host threads
    #[arg(long)]
    pids_limit: Option<i64>,
    id: String,
}

fn parse_size(text: &str) -> Result<i64, &'static str> {
    if text == "-1" { Ok(-1) } else { quantity::size(text).map(u64::cast_signed) }
}

impl UpdateOptions {
    fn resources(&self) -> Result<LinuxResources> {
        if let Some(path) = &self.resources {
            let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
            return bundle::read_json(path, |_| {}).map(|(_, resources)| resources);
        }
        let all = json!({
            "memory": {"limit": self.memory, "reservation": self.memory_reservation, "swap": self.memory_swap},
            "cpu": {
                "quota": self.cpu_quota, "period": self.cpu_period, "shares": self.cpu_share,
                "realtimeRuntime": self.cpu_rt_runtime, "realtimePeriod": self.cpu_rt_period,
                "cpus": self.cpuset_cpus, "mems": self.cpuset_mems,
            },
            "blockIO": self.blkio_weight.map(|weight| json!({"weight": weight})),
            "pids": self.pids_limit.map(|limit| json!({"limit": limit})),
        });
        serde_json::from_value(all).map_err(Failure::new)
    }
}

/// Engines send zero for what they leave alone, which the host would take for a limit.
fn without_zeroes(resources: &LinuxResources) -> LinuxResources {
    /// Says whether anything is left. Zero means something in a list, and for swappiness.
    fn prune(value: &mut Value) -> bool {
        match value {
            Value::Object(fields) => {
                fields.retain(|name, field| name == "swappiness" || prune(field));
                !fields.is_empty()
            }
            Value::Array(items) => !items.is_empty(),
            _ => ![json!(0), json!(""), json!(false), Value::Null].contains(value),
        }
    }
    let mut value = json!(resources);
    prune(&mut value);
    serde_json::from_value(value).unwrap_or_else(|_| resources.clone())
}

/// What the guest is shown once `resources` have been applied on top of `old`.
fn shown(old: GroupLimits, resources: &LinuxResources) -> GroupLimits {
    let limit = |new: Option<i64>, old| new.map_or(old, |new| u64::try_from(new).ok());
    let cpu = resources.cpu().as_ref();
    let period = cpu.and_then(|it| it.period()).or(old.cpu.map(|it| it.1)).unwrap_or(100_000);
    let quota = limit(cpu.and_then(|it| it.quota()), old.cpu.map(|it| it.0));
    GroupLimits {
        memory: limit(resources.memory().and_then(|it| it.limit()), old.memory),
        cpu: quota.map(|quota| (quota, period)),
        tasks: limit(resources.pids().map(|it| it.limit()), old.tasks),
    }
}

fn wanted(config: &Config) -> LinuxResources {
    without_zeroes(&config.linux().resources().clone().unwrap_or_default())
}

/// What the guest of a new container is shown.
pub(super) fn first_limits(config: &Config) -> GroupLimits {
    shown(GroupLimits::default(), &wanted(config))
}

/// Puts a new supervisor in its cgroup, before it has any children.
pub(super) fn confine(
    runtime: &Runtime,
    config: &Config,
    container: &mut Container,
    pid: i32,
) -> Result<()> {
    let mut resources = wanted(config);
    pod::weigh_for_sentry(&container.record, &mut resources);
    let mut cgroup = container.record.require_cgroup("confine")?.clone();
    let made = cgroup.make(pid, runtime.is_rootless);
    container.record.cgroup = Some(cgroup.clone());
    if runtime.is_rootless {
        resources.set_devices(None);
    }
    match made {
        Err(failure) if runtime.is_rootless && resources == LinuxResources::default() => {
            tracing::info!("{}", failure.message);
            container.record.cgroup = None;
            return container.save();
        }
        made => made?,
    }
    container.record.limits = first_limits(config);
    container.save()?;
    cgroup.limit(&resources).and_then(|()| cgroup.limit_devices(&resources))
}

pub fn update(runtime: &Runtime, options: &UpdateOptions) -> Result<u8> {
    let mut resources = without_zeroes(&options.resources()?);
    let mut container = runtime.store.lock(&options.id)?;
    pod::weigh_for_sentry(&container.record, &mut resources);
    container.expect("update", &[Status::Created, Status::Running, Status::Paused])?;
    let supervisor = container.connect()?;
    container.record.require_cgroup("update")?.limit(&resources)?;
    container.record.limits = shown(container.record.limits, &resources);
    supervisor.offer(&Request::SetLimits(container.record.limits));
    container.save().map(|()| 0)
}

/// Prints statistics once, or else at each `interval` until the container stops.
pub fn events(runtime: &Runtime, id: &str, interval: Option<Duration>) -> Result<u8> {
    let container = runtime.store.open(id)?;
    container.expect("watch", &[Status::Created, Status::Running, Status::Paused])?;
    let cgroup = container.record.require_cgroup("watch")?;
    let supervisor = container.record.alive();
    let emit = |event: Value| print(format!("{event}\n").as_bytes());
    let mut kills = cgroup.memory_kills();
    loop {
        emit(json!({"type": "stats", "id": id, "data": cgroup.statistics()}))?;
        let (Some(interval), Some(supervisor)) = (interval, &supervisor) else { return Ok(0) };
        let has_ended = supervisor.ends_within(interval);
        let before = std::mem::replace(&mut kills, cgroup.memory_kills());
        if kills > before {
            emit(json!({"type": "oom", "id": id}))?;
        }
        if has_ended {
            return Ok(0);
        }
    }
}
