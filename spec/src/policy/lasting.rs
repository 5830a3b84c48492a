//! The spec of a lasting sandbox: how it is written down, and how a later command joins it.
//!
//! It is written down as flags, since their names and values never change.

use std::ffi::{OsStr, OsString};
use std::fmt::{self, Display};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use clap::{Parser, ValueEnum};
use ravelin_gofer::net::trust_store;

use super::chosen::split;
use super::environment::Supplied;
use super::paths::{normalize, resolve};
use super::user::Ids;
use super::{Caller, Given, MountOptions, NetworkOptions, OversightOptions, Spec, patterns, tools};
use crate::failure::{Cause, Result};
use crate::{Isolation, Limit, Limits, Platform, Process};

/// One flag, without its dashes. A switch has no value.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub key: String,
    pub value: Option<OsString>,
}

/// These are only defaults, which each command may add to or override.
const PER_COMMAND: [&str; 2] = ["env", "user"];

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Flags {
    #[command(flatten)]
    spec: Spec,
    #[command(flatten)]
    isolation: Isolation,
}

impl Spec {
    /// The settings that last as long as the sandbox. Fails for one that it cannot have.
    pub fn settings(&self) -> Result<Vec<Setting>> {
        // With no `..`, a new field does not compile until it is placed here.
        let Self {
            mounts: MountOptions { rootfs, image, project: _, cow, ro, rw, hide, protect, no_tools },
            network: NetworkOptions { net, allow_net, secret, proxy, publish },
            limits: Limits { memory, pids, disk, cpus, timeout: _ },
            oversight: OversightOptions { ask, hook, ask_timeout, audit },
            isolation: Isolation { platform, allow_weak_confinement },
            env,
            user,
            changes,
            from,
            strace,
            stats,
            cwd: _,
            no_entrypoint: _,
            name: _,
            detach: _,
            sources: _,
            template: _,
            service: _,
            build_step: _,
        } = self;
        let unfit = [
            (changes.is_some(), "--changes: a lasting sandbox keeps its changes itself"),
            (*ask, "--ask: the sandbox outlasts this terminal; use --hook"),
            (*strace, "--strace: it traces a whole sandbox; run strace inside instead"),
            (*stats, "--stats: it counts for a whole sandbox; run strace -c inside instead"),
        ];
        if let Some((_, why)) = unfit.into_iter().find(|(is_given, _)| *is_given) {
            return Err(Cause::Invalid.because(format_args!("cannot use --name with {why}")));
        }
        let mut all = Vec::new();
        let mut add = |key: &str, values: Vec<OsString>| {
            all.extend(values.into_iter().map(|it| Setting { key: key.into(), value: Some(it) }));
        };
        let (rootfs, user, hook, audit) =
            (rootfs.as_slice(), user.as_slice(), hook.as_slice(), audit.as_slice());
        let mounts = [("rootfs", rootfs), ("cow", cow), ("ro", ro), ("rw", rw)];
        let others = [("hide", &hide[..]), ("protect", protect), ("env", env), ("user", user)];
        let rest = [
            ("hook", hook),
            ("audit", audit),
            ("from", from.as_slice()),
            ("image", image.as_slice()),
        ];
        for (key, list) in mounts.into_iter().chain(others).chain(rest) {
            add(key, list.iter().map(|it| it.text.clone()).collect());
        }
        add("net", texts(net.iter().map(name_of)));
        add("allow-net", texts(allow_net));
        add("secret", texts(secret));
        add("proxy", texts(proxy));
        add("publish", texts(publish));
        let size = |it: Limit| it.show(crate::quantity::show_size);
        add("memory", texts(memory.map(size)));
        add("disk", texts(disk.map(size)));
        add("pids", texts(pids.map(|it| it.show(|count| count.to_string()))));
        add("cpus", texts(cpus));
        add("ask-timeout", texts(ask_timeout.map(|it| format!("{}s", it.as_secs_f64()))));
        let platforms = Vec::from_iter(platform.iter().map(name_of)).join(",");
        add("platform", texts(Some(platforms).filter(|it| !it.is_empty())));
        let switches =
            [("no-tools", *no_tools), ("allow-weak-confinement", *allow_weak_confinement)];
        let switches = switches.into_iter().filter(|(_, is_on)| *is_on);
        all.extend(switches.map(|(key, _)| Setting { key: key.into(), value: None }));
        Ok(all)
    }

    pub fn from_settings<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> Result<Self> {
        let flag = |Setting { key, value }: &Setting| {
            let value = value.iter().flat_map(|it| [OsStr::new("="), it]);
            OsString::from_iter(["--".as_ref(), key.as_ref()].into_iter().chain(value))
        };
        let flags = Flags::try_parse_from(settings.into_iter().map(flag)).map_err(|error| {
            let text = error.to_string();
            Cause::Invalid
                .because(text.trim_start_matches("error: ").lines().next().unwrap_or_default())
        })?;
        Ok(Self { isolation: flags.isolation, ..flags.spec })
    }

    /// Fails if this spec asks for something that a sandbox does not have which `maker` has `made`.
    pub fn check_against(&self, caller: &Caller, made: &[Setting], maker: &Caller) -> Result<()> {
        let given = self.settings()?;
        let has = |wanted: &Setting| {
            let mut same_key = made.iter().filter(|it| it.key == wanted.key);
            same_key.any(|it| it.meaning(maker) == wanted.meaning(caller))
        };
        let is_met = |wanted: &&Setting| match (&*wanted.key, wanted.value.as_deref()) {
            (key, _) if PER_COMMAND.contains(&key) => true,
            // It only allows a host to be weak.
            ("allow-weak-confinement", _) => true,
            ("net", Some(value)) if value == "none" => made.iter().all(|it| match &*it.key {
                "net" | "allow-net" | "secret" => given.contains(it),
                _ => true,
            }),
            ("platform", _) if made.iter().all(|it| it.key != "platform") => {
                matches!(self.isolation.platform[..], [Platform::Auto | Platform::Seccomp, ..])
            }
            _ => has(wanted),
        };
        let Some(unmet) = given.iter().find(|it| !is_met(it)) else { return Ok(()) };
        let is_related =
            |it: &&Setting| it.key == unmet.key || unmet.key == "net" && it.key == "allow-net";
        let own =
            Vec::from_iter(made.iter().filter(is_related).map(|it| it.meaning(maker).to_string()));
        let own = if own.is_empty() { format!("no --{}", unmet.key) } else { own.join(" ") };
        let meaning = Some(unmet.meaning(caller)).filter(|it| it != unmet);
        let here = meaning.map(|it| format!(", since from this folder it means {it}"));
        let (origin, here) = (self.origin_of(unmet), here.unwrap_or_default());
        Err(Cause::Invalid
            .because(format_args!("{unmet}{origin} contradicts how it was made, with {own}{here}")))
    }

    /// Names the policy that a setting has come from, if any. Only paths remember their lines.
    fn origin_of(&self, setting: &Setting) -> String {
        let (mounts, oversight) = (&self.mounts, &self.oversight);
        let paths = match &*setting.key {
            "rootfs" => mounts.rootfs.as_slice(),
            "image" => mounts.image.as_slice(),
            "cow" => &mounts.cow,
            "ro" => &mounts.ro,
            "rw" => &mounts.rw,
            "hide" => &mounts.hide,
            "protect" => &mounts.protect,
            "hook" => oversight.hook.as_slice(),
            "audit" => oversight.audit.as_slice(),
            "from" => self.from.as_slice(),
            _ if self.sources.is_empty() => &[],
            _ => {
                let files = self.sources.join(OsStr::new(" or "));
                return format!(" (from a flag, or the policy {})", files.display());
            }
        };
        let given = paths.iter().find(|it| Some(&it.text) == setting.value.as_ref());
        let origin = given.and_then(|it| it.origin.as_ref());
        origin.map(|it| format!(" (from the policy {it})")).unwrap_or_default()
    }

    /// The process for `command` in a sandbox that has these `made` settings, and whose launcher has
    /// resolved them to `base`. `caller` starts it in `cwd`. This spec names the sandbox's image by its id.
    pub fn command_in(
        self,
        (made, maker): (&[Setting], &Caller),
        base: Process,
        command: Vec<OsString>,
        (caller, cwd): (&Caller, &Path),
    ) -> Result<Process> {
        let given = |key: &str| {
            let values = made.iter().filter(|it| it.key == key).filter_map(|it| it.value.clone());
            Vec::from_iter(values.map(Given::from))
        };
        let mut spec = Self { env: [given("env"), self.env].concat(), ..self };
        spec.mounts.rootfs = given("rootfs").pop();
        let image = spec.open_image()?;
        let Ids { uid, gid, groups } = match spec.user {
            Some(_) => spec.ids(image.as_ref(), maker)?,
            None => Ids { uid: base.uid, gid: base.gid, groups: base.groups.clone() },
        };
        let inherited = base.env.iter().filter_map(|entry| {
            let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
            Some((str::from_utf8(name).ok()?, OsStr::from_bytes(&value[1..])))
        });
        let inherited = Vec::from_iter(inherited);
        let home = inherited.iter().find(|it| it.0 == "HOME").map_or("/".as_ref(), |it| it.1);
        let shows_tools =
            spec.mounts.has_hosts_root() && made.iter().all(|it| it.key != "no-tools");
        let tools = shows_tools.then(|| tools::variables_for(&inherited));
        spec.network.secret =
            given("secret").iter().map(|it| it.text.to_string_lossy().into()).collect();
        let mut trust = trust_store::variables(true);
        trust.retain(|(name, value)| inherited.contains(&(name, value.as_ref())));
        let supplied = Supplied { home: home.as_ref(), tools: &tools.unwrap_or_default(), trust };
        let env = spec.environment(image.as_ref(), supplied, caller)?;
        let args =
            spec.command_for(image.as_ref(), command).into_iter().map(OsString::into_vec).collect();
        Ok(Process {
            args,
            unlogged: spec.given_among(&env),
            env,
            cwd: cwd.into(),
            uid,
            gid,
            groups,
            timeout: spec.limits.timeout,
            ..base
        })
    }
}

impl Setting {
    /// The same setting, with its paths as they are from anywhere.
    pub fn meaning(&self, caller: &Caller) -> Self {
        let Some(value) = &self.value else { return self.clone() };
        let absolute = |path: &Path| resolve(&caller.cwd.join(path)).into_os_string();
        let value = match &*self.key {
            "cow" | "ro" | "rw" => match split(&Given::from(value)) {
                (host, Some(guest)) if normalize(guest) != absolute(host) => {
                    [absolute(host), normalize(guest).into()].join(":".as_ref())
                }
                (host, _) => absolute(host),
            },
            "hide" | "protect" if patterns::is_floating(value.as_bytes()) => value.clone(),
            "hook" if !value.as_bytes().contains(&b'/') => value.clone(),
            "hide" | "protect" | "hook" | "rootfs" | "audit" => absolute(value.as_ref()),
            _ => value.clone(),
        };
        Self { key: self.key.clone(), value: Some(value) }
    }
}

impl Display for Setting {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "--{}", self.key)?;
        let Some(value) = self.value.as_ref().map(|it| it.to_string_lossy()) else { return Ok(()) };
        // A proxy's password is not repeated.
        match value.rsplit_once('@').filter(|_| self.key == "proxy") {
            Some((_, server)) => write!(out, " USER:PASSWORD@{server}"),
            None => write!(out, " {value}"),
        }
    }
}

fn texts(values: impl IntoIterator<Item: ToString>) -> Vec<OsString> {
    values.into_iter().map(|it| it.to_string().into()).collect()
}

fn name_of(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|it| it.get_name().into()).unwrap_or_default()
}

#[test]
fn every_setting_comes_back_as_it_was_written_down() {
    let flags = "--rootfs r --image i --cow a:/b --ro c --rw d --hide *.pem --protect .git --no-tools --env A=1 \
        --user 7 --from s --net open --allow-net example.org:443 --secret K@a.org/b --proxy p:1 --publish [::1]:80:81 --memory 1536M --pids none \
        --publish 53:54/udp --disk 1234567 --cpus 1.5 --hook ./h --ask-timeout 0.25 --audit log --platform kvm,ptrace";
    let Flags { spec, isolation } = Flags::parse_from(flags.split_whitespace());
    let spec = Spec { isolation, ..spec };
    let settings = spec.settings().unwrap();
    assert_eq!(settings.len(), flags.matches("--").count());
    assert_eq!(format!("{:?}", Spec::from_settings(&settings).unwrap()), format!("{spec:?}"));
}
