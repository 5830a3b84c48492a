//! Fuzz targets for what people write: command lines, policies and bundles. No sandbox is started.

#[path = "../fuzz/target.rs"]
mod target;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use clap::Parser;
use ravelin_oci::bundle::Config;
use ravelin_spec::Spec;
use tracing::subscriber::{NoSubscriber, with_default};

use self::target::Target;
use crate::cli::{Cli, Command};

/// The input is the arguments, with a space between each two.
pub const COMMAND_LINES: Target = Target {
    seeds: || {
        let lines = [
            "do --ro /usr/share:/data --hide /usr/share/doc --cwd /tmp --env A=b --user 1:2 -- true",
            "do --net open --allow-net *.a.org:443 --publish [::1]:8080:80 --platform ptrace true",
            "--root state --log-format json exec --user 1:2 --cap CAP_KILL --env A=b name true",
            "update --memory 512m --cpu-quota 50000 --pids-limit 9 name",
            "kill --all name SIGRTMIN+3",
            "events --interval 1.5s name",
        ];
        lines.map(Vec::from).into()
    },
    run: |input| {
        let words = input.split(|&byte| byte == b' ').map(OsStr::from_bytes);
        let parsed = Cli::try_parse_from([OsStr::new("ravelin")].into_iter().chain(words));
        if let Ok(Cli { command: Command::Do(options), isolation, .. }) = parsed {
            let caller = ravelin_spec::Caller::current().unwrap();
            let Ok((spec, command)) = options.into_spec(isolation, &caller) else { return };
            if let Ok(settings) = spec.settings() {
                Spec::from_settings(&settings).unwrap();
            }
            let _ = spec.resolve(command, &caller);
        }
    },
};

/// The input is a policy file.
pub const POLICIES: Target = Target {
    seeds: || vec![include_bytes!("../examples/policies/package-install.toml").into()],
    run: |input| {
        if let Err(failure) = Spec::parse(input, "policy".as_ref(), None) {
            assert!(failure.message.contains("policy, line "), "{failure:?}");
        }
    },
};

/// The input is a `config.json`.
pub const BUNDLES: Target =
    Target { seeds: || vec![include_bytes!("../fuzz/config.json").into()], run: read_bundle };

fn read_bundle(input: &[u8]) {
    let bundle = tempfile::tempdir().unwrap();
    fs::create_dir(bundle.path().join("rootfs")).unwrap();
    fs::write(bundle.path().join("config.json"), input).unwrap();
    // With no log at all, warnings would be printed.
    with_default(NoSubscriber::new(), || {
        match Config::load(bundle.path())
            .and_then(|config| config.sandbox(&Default::default(), false))
        {
            Ok(spec) => assert!(spec.mounts.iter().all(|mount| mount.path.is_absolute())),
            Err(failure) => assert!(failure.message.contains("config.json"), "{failure:?}"),
        }
    });
}

#[test]
fn no_command_line_causes_a_panic() {
    COMMAND_LINES.exercise(30);
}

#[test]
fn any_policy_is_understood_or_blamed_by_line() {
    POLICIES.exercise(1000);
}

#[test]
fn any_bundle_is_understood_or_blamed() {
    BUNDLES.exercise(500);
}
