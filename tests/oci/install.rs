//! `install`, which changes the engines' configuration.

use serde_json::json;

use crate::bundle::bundle_tests;
use crate::harness::Run;

bundle_tests! {
    fn install_keeps_the_rest_of_dockers_configuration(bundle: &mut Bundle) {
        bundle.site.write("daemon.json", r#"{"z": 1, "runtimes": {"other": {"path": "x"}}, "a": [2]}"#);
        let install = |flags: &[&str]| bundle.ravelin(&["install", "--config", "daemon.json"]).args(flags).outcome();
        assert!(install(&["--", "--platform=ptrace"]).stdout.contains("BinaryName"));
        assert_eq!(install(&[]).status, 0);
        let ours = json!({"path": bundle.site.binary, "runtimeArgs": ["--platform=ptrace"]});
        let expected = json!({"z": 1, "runtimes": {"other": {"path": "x"}, "ravelin": ours}, "a": [2]});
        assert_eq!(bundle.read("daemon.json"), format!("{expected:#}\n"));
        bundle.site.write("daemon.json", "{,}");
        assert!(install(&[]).stderr.contains("line 1"));
        assert_eq!(bundle.read("daemon.json"), "{,}");
    }

    fn install_writes_the_tables_for_each_version_of_containerds_configuration(bundle: &mut Bundle) {
        let install = |before: &str| {
            bundle.site.write("config.toml", before);
            let outcome = bundle.ravelin(&["install", "--containerd", "config.toml"]).outcome();
            (bundle.read("config.toml"), outcome.stderr)
        };
        let ours = |runtimes: &str, uses_systemd: bool| format!(
            "\n[{runtimes}.ravelin]\nruntime_type = \"io.containerd.runc.v2\"\nprivileged_without_host_devices = true\n\
             \n[{runtimes}.ravelin.options]\nBinaryName = {:?}\nSystemdCgroup = {uses_systemd}\n",
            bundle.site.binary
        );
        let plugins = [("", "cri"), ("version = 2\n", r#""io.containerd.grpc.v1.cri""#), ("version = 3\n", r#""io.containerd.cri.v1.runtime""#)];
        for (version, plugin) in plugins {
            let runtimes = format!("plugins.{plugin}.containerd.runtimes");
            let before = format!("{version}# Kept.\n[{runtimes}.runc.options]\nSystemdCgroup = true\n");
            let after = before.clone() + &ours(&runtimes, true);
            assert_eq!([install(&before).0, install(&after).0], [&*after; 2]);
        }
        let runtimes = format!("plugins.{}.containerd.runtimes", plugins[1].1);
        let with_runc = format!("version = 2\n\n[{runtimes}.runc]\nruntime_type = \"io.containerd.runc.v2\"\n");
        assert_eq!(install("").0, with_runc + &ours(&runtimes, false));
        for (wrong, complaint) in [("version = 9\n", "`version`"), ("plugins = 1\n", "`plugins` should be a table"), ("[", "line 1")] {
            let (after, said) = install(wrong);
            assert!(after == wrong && said.contains(complaint), "{said}");
        }
    }
}
