//! `root`, `mounts`, and all else that a bundle puts in the container's tree.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use oci_spec::runtime::{self as oci, LinuxDevice, LinuxDeviceType};
use ravelin_abi::fs::{DeviceId, FileType, MountFlags as F};
use ravelin_gofer::{FileOwner, Grant, Rights};
use ravelin_sentry::dev;
use ravelin_spec::failure::Result;
use ravelin_spec::{FileSystem, Mount, Node, Source, warn};

use super::{Config, has_items, ignored, invalid};

/// The option that sets each flag, and the one that clears it. A volume is one mount with all that is
/// below it, so the recursive forms (`rro`, `rnosuid`) mean the same as the plain ones.
const FLAGS: [(F, &str, &str); 12] = [
    (F::RDONLY, "ro", "rw"),
    (F::NOSUID, "nosuid", "suid"),
    (F::NODEV, "nodev", "dev"),
    (F::NOEXEC, "noexec", "exec"),
    (F::NOATIME, "noatime", "atime"),
    (F::NODIRATIME, "nodiratime", "diratime"),
    (F::RELATIME, "relatime", "norelatime"),
    (F::STRICTATIME, "strictatime", "nostrictatime"),
    (F::NOSYMFOLLOW, "nosymfollow", "symfollow"),
    (F::SYNCHRONOUS, "sync", "async"),
    (F::LAZYTIME, "lazytime", "nolazytime"),
    (F::SILENT, "silent", "loud"),
];
const PROPAGATION: [(F, &str); 4] = [
    (F::PRIVATE, "private"),
    (F::SHARED, "shared"),
    (F::SLAVE, "slave"),
    (F::UNBINDABLE, "unbindable"),
];

/// The mount options that are not specific to a file system.
pub fn mount_options() -> impl Iterator<Item = String> {
    let names = |flags: &'static [(F, &str, &str)]| flags.iter().flat_map(|it| [it.1, it.2]);
    let recursive = names(&FLAGS[..9]).chain(PROPAGATION.map(|(_, name)| name)).chain(["bind"]);
    let plain = names(&FLAGS[9..]).chain(["defaults", "tmpcopyup"]);
    recursive.flat_map(|name| [name.into(), format!("r{name}")]).chain(plain.map(String::from))
}

const LABELS: [&str; 4] = ["context", "fscontext", "defcontext", "rootcontext"];

#[derive(Default)]
struct Options {
    flags: F,
    is_bind: bool,
    is_recursive: bool,
    copies_up: bool,
    propagation: Option<F>,
    /// The options that are specific to the file system.
    own: Vec<String>,
}

fn propagation(option: &str) -> Option<F> {
    PROPAGATION.iter().find_map(|&(flag, name)| match option.strip_suffix(name)? {
        "" => Some(flag),
        "r" => Some(flag | F::REC),
        _ => None,
    })
}

impl Options {
    fn parse(list: &[String]) -> Self {
        let mut options = Self::default();
        for option in list {
            let is = |name: &str| option == name || option.strip_prefix('r') == Some(name);
            match FLAGS.iter().find(|(_, set, clear)| is(set) || is(clear)) {
                Some(&(flag, set, _)) => options.flags.set(flag, is(set)),
                None if is("bind") => {
                    (options.is_bind, options.is_recursive) = (true, option == "rbind")
                }
                None if option == "tmpcopyup" => options.copies_up = true,
                None if option == "defaults" => {}
                // The guest's files have no SELinux labels.
                None if option.split_once('=').is_some_and(|it| LABELS.contains(&it.0)) => {}
                None if propagation(option).is_some() => options.propagation = propagation(option),
                None => options.own.push(option.clone()),
            }
        }
        options
    }
}

impl Config {
    /// In the order in which they are made.
    pub fn mounts(&self) -> Result<Vec<Mount>> {
        let is_read_only = self.spec.root().as_ref().and_then(|root| root.readonly()) == Some(true);
        let flags = if is_read_only { F::RDONLY } else { F::empty() };
        let mut mounts = vec![Mount::new("/", Source::Volume(grant(&self.rootfs, flags), flags))];
        let mut frozen = Vec::new();
        for (index, entry) in self.spec.mounts().iter().flatten().enumerate() {
            let path = Path::new("/").join(entry.destination());
            let options = Options::parse(entry.options().as_deref().unwrap_or_default());
            let propagation =
                options.propagation.filter(|it| it.intersects(F::SHARED | F::UNBINDABLE));
            let mut source = self.source(&format!("mounts[{index}]"), entry, options)?;
            // `/dev` becomes read-only only once its nodes have been made.
            if let Source::FileSystem(dev) = &mut source
                && path == Path::new("/dev")
                && dev.flags.contains(F::RDONLY)
            {
                dev.flags -= F::RDONLY;
                frozen.push(Mount::new(&path, Source::Frozen));
            }
            mounts.push(Mount::new(&path, source));
            mounts.extend(propagation.map(|kind| Mount::new(path, Source::Propagation(kind))));
        }
        let dev = mounts.iter().rfind(|it| it.path == Path::new("/dev")).map(|it| &it.source);
        let is_hosts = matches!(dev, Some(Source::Volume(..)));
        let takes_links = dev.is_some() || !is_read_only;
        mounts.extend(self.devices()?);
        if !is_hosts {
            let node = |(name, DeviceId { major, minor })| {
                Mount::new(format!("/dev/{name}"), Source::Node(Node::character(major, minor)))
            };
            let link = |(name, target): (_, &str)| {
                Mount::new(format!("/dev/{name}"), Source::Symlink(target.into()))
            };
            // A container's `ptmx` is a symlink, since its bundle mounts its own `devpts`.
            mounts.extend(dev::nodes().filter(|&(name, _)| name != "ptmx").map(node));
            let links = [("ptmx", "pts/ptmx")].into_iter().chain(dev::LINKS);
            mounts.extend(links.map(link).filter(|_| takes_links));
        }
        let linux = self.linux();
        mounts.extend(frozen);
        mounts.extend(paths("linux.readonlyPaths", linux.readonly_paths(), || Source::Frozen)?);
        mounts.extend(paths("linux.maskedPaths", linux.masked_paths(), || Source::Masked)?);
        if let Some(name) = linux.rootfs_propagation().as_deref().filter(|name| !name.is_empty()) {
            let unknown = || invalid("linux.rootfsPropagation", format!("{name:?} is unknown"));
            let kind = propagation(name).ok_or_else(unknown)?;
            mounts.push(Mount::new("/", Source::Propagation(kind)));
        }
        Ok(mounts)
    }

    fn source(&self, field: &str, entry: &oci::Mount, options: Options) -> Result<Source> {
        let refuse = |part, cause: &str| Err(invalid(format!("{field}.{part}"), cause));
        let is_mapped = has_items(entry.uid_mappings()) || has_items(entry.gid_mappings());
        if entry.destination().as_os_str().is_empty() {
            return refuse("destination", "it is empty");
        } else if is_mapped || options.own.iter().any(|it| it.ends_with("idmap")) {
            return refuse("uidMappings", "Ravelin has no id-mapped mounts");
        }
        let source = entry.source().as_deref().unwrap_or(Path::new(""));
        let (kind, own) = match entry.typ().as_deref().unwrap_or_default() {
            kind if options.is_bind || kind == "bind" => return self.bind(field, source, &options),
            // The sandbox has its own tree of groups, whatever the host has.
            "cgroup" | "cgroup2" => ("cgroup2", Vec::new()),
            kind @ ("tmpfs" | "proc" | "sysfs" | "devpts" | "mqueue") => (kind, options.own),
            kind => return refuse("type", &format!("Ravelin has no file system {kind:?}")),
        };
        let (kind, source) = (kind.into(), source.display().to_string());
        let Options { flags, copies_up, .. } = options;
        Ok(Source::FileSystem(FileSystem { kind, source, flags, options: own, copies_up }))
    }

    fn bind(&self, field: &str, source: &Path, options: &Options) -> Result<Source> {
        let found = self.bundle.join(source).canonicalize();
        let found = found.and_then(|path| Ok((fs::metadata(&path)?, path)));
        let found = found.map_err(|error| format!("{}: {error}", source.display()));
        let found = if source.as_os_str().is_empty() { Err("it is missing".into()) } else { found };
        let (about, path) = found.map_err(|cause| invalid(format!("{field}.source"), cause))?;
        if options.propagation.is_some_and(|it| it.contains(F::SHARED)) {
            let cause = "what the guest mounts does not propagate to the host";
            ignored(format_args!("{field}.options"), cause);
        }
        let device = DeviceId::decode(about.rdev() as u32);
        if about.file_type().is_char_device() && is_known(device) {
            return Ok(Source::MountedNode(Node::character(device.major, device.minor)));
        } else if !about.is_dir() && !about.is_file() && !about.file_type().is_socket() {
            let path = path.display();
            warn(&format!("{field} of config.json: the guest cannot reach what is behind {path}"));
        }
        let mut grant = grant(&path, options.flags);
        if about.is_dir() && !options.is_recursive {
            grant.hidden = mounts_below(&path);
        }
        Ok(Source::Volume(grant, options.flags))
    }

    fn devices(&self) -> Result<Vec<Mount>> {
        let listed = self.linux().devices().as_deref().unwrap_or_default();
        let convert = |(index, device): (usize, &LinuxDevice)| {
            let refuse = |cause| Err(invalid(format_args!("linux.devices[{index}]"), cause));
            let kind = match device.typ() {
                _ if !device.path().is_absolute() => return refuse("its path is not absolute"),
                LinuxDeviceType::B => FileType::BlockDevice,
                LinuxDeviceType::C | LinuxDeviceType::U => FileType::CharDevice,
                LinuxDeviceType::P => FileType::Fifo,
                LinuxDeviceType::A => return refuse("type `a` is only for cgroup rules"),
            };
            let id = match (device.major().try_into(), device.minor().try_into()) {
                (Ok(_), Ok(_)) if kind == FileType::Fifo => DeviceId::default(),
                (Ok(major), Ok(minor)) => DeviceId::new(major, minor),
                _ => return refuse("its numbers are out of range"),
            };
            let mode = device.file_mode().unwrap_or(0o666) & 0o7777;
            let (uid, gid) = (device.uid().unwrap_or(0), device.gid().unwrap_or(0));
            Ok((device.path().clone(), Node { kind, device: id, mode, uid, gid }))
        };
        let nodes = listed.iter().enumerate().map(convert).collect::<Result<Vec<_>>>()?;
        let is_dead = |node: &Node| {
            node.kind == FileType::BlockDevice
                || (node.kind == FileType::CharDevice && !is_known(node.device))
        };
        if let Some((path, _)) = nodes.iter().find(|(_, node)| is_dead(node)) {
            warn(&format!(
                "linux.devices of config.json: host devices such as {} have nodes, but cannot be opened",
                path.display()
            ));
        }
        let wanted = nodes.into_iter().filter(|(path, _)| path != Path::new("/dev/ptmx"));
        Ok(wanted.map(|(path, node)| Mount::new(path, Source::Node(node))).collect())
    }
}

fn is_known(device: DeviceId) -> bool {
    device == dev::FUSE || dev::nodes().any(|(_, known)| known == device)
}

/// The host's mount points strictly below `folder`.
fn mounts_below(folder: &Path) -> Vec<PathBuf> {
    let table = fs::read("/proc/self/mountinfo").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let unescape = |text: &str| {
        let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
        escapes.iter().fold(text.to_owned(), |text, (code, plain)| text.replace(code, plain))
    };
    let points =
        table.lines().filter_map(|line| Some(PathBuf::from(unescape(line.split(' ').nth(4)?))));
    points.filter(|point| point != folder && point.starts_with(folder)).collect()
}

pub fn grant(host: &Path, flags: F) -> Grant {
    let rights = if flags.contains(F::RDONLY) { Rights::Read } else { Rights::Write };
    Grant { file_owner: FileOwner::Container, shares_locks: true, ..Grant::new(host, rights) }
}

fn paths(field: &str, listed: &Option<Vec<String>>, source: fn() -> Source) -> Result<Vec<Mount>> {
    let convert = |(index, path): (usize, &String)| match path.starts_with('/') {
        true => Ok(Mount::new(path, source())),
        false => Err(invalid(format_args!("{field}[{index}]"), "it is not absolute")),
    };
    listed.iter().flatten().enumerate().map(convert).collect()
}
