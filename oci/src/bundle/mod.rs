//! A bundle's `config.json`, and the sandbox that it describes.
//!
//! Every complaint names its field. A setting that we cannot honour is an error if the workload would
//! be less confined without it, and otherwise a warning.

mod filter;
mod hooks;
mod mounts;
mod process;

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use oci_spec::runtime::{Linux, LinuxNamespaceType as Kind, LinuxPersonalityDomain, Process, Spec};
use ravelin_abi::process::Caps;
use ravelin_spec::failure::{Attempt, Failure, Result};
use ravelin_spec::{Isolation, Network, ResolvedSpec, SandboxKind, spill_folder};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::hooks::Point;
pub use self::mounts::{grant, mount_options};
pub use self::process::{CAPABILITIES, capability_bit, read_process};
use self::process::{take_unknown_capabilities, warn_of_capabilities};

/// The newest version of the runtime specification that Ravelin follows.
pub const SPEC_VERSION: &str = "1.2.1";

pub struct Config {
    pub spec: Spec,
    /// The bytes of `config.json`, as they were read.
    pub text: Vec<u8>,
    pub bundle: PathBuf,
    pub rootfs: PathBuf,
    /// The names that were left out of `spec`.
    unknown_capabilities: Vec<String>,
}

pub fn invalid(field: impl Display, cause: impl Display) -> Failure {
    Failure::new(format_args!("cannot use {field} of config.json: {cause}"))
}

fn ignored(field: impl Display, cause: impl Display) {
    ravelin_spec::warn(&format!("ignoring {field} of config.json: {cause}"));
}

/// Whether an optional list or map is present and not empty.
fn has_items<T>(list: &Option<T>) -> bool
where
    for<'a> &'a T: IntoIterator,
{
    list.iter().flatten().next().is_some()
}

/// Gives the text of a JSON file, and its value after `prepare` has edited that.
pub fn read_json<T: DeserializeOwned>(
    path: &Path,
    prepare: impl FnOnce(&mut Value),
) -> Result<(Vec<u8>, T)> {
    let read = || {
        let text = fs::read(path)?;
        let json = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
        let mut value = serde_json::from_slice(json)?;
        prepare(&mut value);
        let value = serde_path_to_error::deserialize(value).map_err(io::Error::other)?;
        io::Result::Ok((text, value))
    };
    read().to(format_args!("read {}", path.display()))
}

impl Config {
    /// Reads a bundle's `config.json`, and checks it.
    pub fn load(bundle: &Path) -> Result<Self> {
        let bundle =
            bundle.canonicalize().to(format_args!("open the bundle {}", bundle.display()))?;
        let mut config = Self::parse(&bundle.join("config.json"), &bundle)?;
        config.check()?;
        warn_of_capabilities(&config.unknown_capabilities);
        let found = config.rootfs.canonicalize().and_then(|path| fs::read_dir(&path).map(|_| path));
        config.rootfs = found.map_err(|error| {
            invalid("root.path", format_args!("{}: {error}", config.rootfs.display()))
        })?;
        Ok(config)
    }

    pub fn parse(path: &Path, bundle: &Path) -> Result<Self> {
        let mut unknown_capabilities = Vec::new();
        let (text, spec): (_, Spec) = read_json(path, |config| {
            unknown_capabilities.extend(config.get_mut("process").map(take_unknown_capabilities));
        })?;
        let unknown_capabilities = unknown_capabilities.concat();
        let root =
            spec.root().as_ref().map(|root| root.path()).filter(|it| !it.as_os_str().is_empty());
        let rootfs = bundle.join(root.ok_or_else(|| invalid("root.path", "it is missing"))?);
        Ok(Self { spec, text, bundle: bundle.into(), rootfs, unknown_capabilities })
    }

    pub fn process(&self) -> Result<&Process> {
        self.spec.process().as_ref().ok_or_else(|| invalid("process", "it is missing"))
    }

    pub fn linux(&self) -> &Linux {
        // `Linux::default()` is a whole template, and not empty.
        static EMPTY: LazyLock<Linux> =
            LazyLock::new(|| serde_json::from_str("{}").expect("all is optional"));
        self.spec.linux().as_ref().unwrap_or_else(|| &EMPTY)
    }

    /// `Some` if the bundle asks for a namespace of this kind, with its path if it is an existing one.
    pub fn namespace(&self, kind: Kind) -> Option<Option<&Path>> {
        let entry = self.linux().namespaces().iter().flatten().find(|it| it.typ() == kind)?;
        Some(entry.path().as_deref().filter(|path| !path.as_os_str().is_empty()))
    }

    /// Whether the container is to be in the same namespace of this kind as a process of the host.
    pub fn is_in_namespace_of(&self, kind: Kind, process: impl Display) -> bool {
        let (own, theirs) = (namespace_path("self", kind), namespace_path(process, kind));
        let path = self.namespace(kind).unwrap_or(Some(&own));
        path.is_some_and(|it| namespace_identity(it) == namespace_identity(&theirs))
    }

    /// Paths below `/proc/sys`, with their values.
    pub fn settings(&self) -> Result<Vec<(String, String)>> {
        let convert = |(name, value): (&String, &String)| {
            let path = if name.contains('/') { name.clone() } else { name.replace('.', "/") };
            let refuse = |cause| Err(invalid("linux.sysctl", cause));
            if path.split('/').any(|part| matches!(part, "" | "." | "..")) {
                return refuse(format!("{name:?} is not the name of a setting"));
            } else if path.starts_with("net/") && self.is_in_namespace_of(Kind::Network, "self") {
                return refuse(format!("{name} would change the host's network"));
            }
            Ok((path, value.clone()))
        };
        let mut settings =
            self.linux().sysctl().iter().flatten().map(convert).collect::<Result<Vec<_>>>()?;
        settings.sort();
        Ok(settings)
    }

    pub fn sandbox(&self, isolation: &Isolation, starts_pod: bool) -> Result<ResolvedSpec> {
        let process = self.process()?;
        let mut command = self.job(process)?;
        command.shows_console = process.terminal() == Some(true);
        // A pod's network gofer also serves the containers that are yet to come.
        let binds_low_ports = starts_pod
            || command.capabilities.is_none_or(|it| {
                Caps::from_bits_retain(it.bounding | it.permitted).contains(Caps::NET_BIND_SERVICE)
            });
        let is_init = self.namespace(Kind::Pid) == Some(None);
        let kind = SandboxKind::Container { is_init, starts_pod };
        Ok(ResolvedSpec {
            isolation: isolation.clone(),
            hostname: self.spec.hostname().clone().unwrap_or_default(),
            domain_name: self.spec.domainname().clone().filter(|name| !name.is_empty()),
            settings: self.settings()?,
            spill: spill_folder(),
            network: Network::Shared { binds_low_ports },
            ..ResolvedSpec::container(kind, command, self.mounts()?)
        })
    }

    fn check(&self) -> Result<()> {
        let (spec, linux) = (&self.spec, self.linux());
        let version = spec.version();
        let numbers =
            Vec::from_iter(version.split(['-', '+']).next().unwrap_or_default().split('.'));
        let is_number = |text: &str| text.parse::<u32>().is_ok();
        if !matches!(numbers[..], ["1", minor, patch] if is_number(minor) && is_number(patch)) {
            return Err(invalid("ociVersion", format!("{version:?} is not a version 1.x.y")));
        }
        for (field, name) in [("hostname", spec.hostname()), ("domainname", spec.domainname())] {
            if name.as_ref().is_some_and(|name| name.len() > 64) {
                return Err(invalid(field, "it is longer than 64 bytes"));
            }
        }
        for point in Point::ALL {
            for (index, hook) in point.hooks(self).iter().enumerate() {
                let field = |name| format!("hooks.{}[{index}].{name}", point.name());
                if !hook.path().is_absolute() {
                    return Err(invalid(field("path"), "it is not absolute"));
                } else if hook.timeout().is_some_and(|seconds| seconds <= 0) {
                    return Err(invalid(field("timeout"), "it must be above zero"));
                }
            }
        }
        if has_items(linux.net_devices()) {
            return Err(invalid("linux.netDevices", "no device can be moved into a sandbox"));
        }
        let domain = linux.personality().as_ref().map(|it| it.domain());
        let is_32_bit = domain.is_some_and(|it| it != LinuxPersonalityDomain::PerLinux);
        let has_label = linux.mount_label().as_ref().is_some_and(|label| !label.is_empty());
        let has_rdma = linux.resources().as_ref().is_some_and(|it| has_items(it.rdma()));
        for (field, is_set) in [
            ("linux.intelRdt", linux.intel_rdt().is_some()),
            ("linux.memoryPolicy", linux.memory_policy().is_some()),
            ("linux.timeOffsets", has_items(linux.time_offsets())),
            ("linux.personality", is_32_bit),
            ("linux.mountLabel", has_label),
            ("linux.resources.rdma", has_rdma),
            ("solaris", spec.solaris().is_some()),
            ("windows", spec.windows().is_some()),
            ("vm", spec.vm().is_some()),
        ] {
            is_set.then(|| ignored(field, "Ravelin does not support it"));
        }
        self.check_namespaces()
    }

    /// For a container that joins no pod.
    pub fn warn_of_unshared_namespaces(&self) {
        let listed = self.linux().namespaces().iter().flatten().map(|it| it.typ()).enumerate();
        for (index, kind) in listed.filter(|it| self.namespace(it.1).flatten().is_some()) {
            let field = format!("linux.namespaces[{index}].path");
            match kind {
                Kind::Pid => ignored(field, "only the containers of a pod share processes"),
                Kind::Ipc => {
                    tracing::warn!("{field}: only the containers of a pod share IPC objects")
                }
                _ => {}
            }
        }
    }

    fn check_namespaces(&self) -> Result<()> {
        let (linux, field) = (self.linux(), "linux.namespaces");
        let listed = linux.namespaces().as_deref().unwrap_or_default();
        for (index, entry) in listed.iter().enumerate() {
            let (kind, field) = (entry.typ(), format!("{field}[{index}]"));
            if listed[..index].iter().any(|earlier| earlier.typ() == kind) {
                return Err(invalid(field, format_args!("{kind} is listed twice")));
            }
            match (kind, self.namespace(kind).flatten()) {
                (_, Some(path)) if !is_namespace(path, kind) => {
                    let cause = format!("{} is not a {kind} namespace", path.display());
                    return Err(invalid(format_args!("{field}.path"), cause));
                }
                (Kind::Time, _) => ignored(field, "a sandbox has the host's clocks"),
                (Kind::Mount, Some(_)) => {
                    ignored(field + ".path", "a container has mounts of its own")
                }
                _ => {}
            }
        }
        if self.namespace(Kind::Pid).is_none() {
            ravelin_spec::warn(
                "linux.namespaces has no pid namespace, but a sandbox never sees the host's processes",
            );
        }
        for (id, map) in [("uid", linux.uid_mappings()), ("gid", linux.gid_mappings())] {
            let cause = match (self.namespace(Kind::User), has_items(map)) {
                (None, true) => "linux.namespaces has no user namespace",
                (Some(None), false) => "a new user namespace needs them",
                _ => continue,
            };
            return Err(invalid(format_args!("linux.{id}Mappings"), cause));
        }
        Ok(())
    }
}

pub fn namespace_path(process: impl Display, kind: Kind) -> PathBuf {
    format!("/proc/{process}/ns/{kind}").into()
}

pub fn namespace_identity(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).map(|it| (it.dev(), it.ino())).ok()
}

/// Whether `path` stands for a namespace of this kind.
fn is_namespace(path: &Path, kind: Kind) -> bool {
    const NS_GET_NSTYPE: libc::Ioctl = 0xb703;
    // SAFETY: the request takes no argument.
    let kind_of = |file: File| unsafe { libc::ioctl(file.as_raw_fd(), NS_GET_NSTYPE) };
    path.is_file() && File::open(path).is_ok_and(|file| kind_of(file) == kind as i32)
}
