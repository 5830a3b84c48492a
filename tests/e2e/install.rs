//! The binary stands alone once it is installed.

use std::process::Command;

use crate::harness::{Platform, Run, Site, User};

/// Installs the checkout's last commit from a clone, which is gone by the time the binary runs.
#[test]
#[ignore = "builds everything again; `scripts/test --all` runs it"]
fn cargo_install_from_git_gives_a_binary_that_runs_anywhere() {
    let mut site = Site::new(Platform::Seccomp, User::Ordinary).unwrap();
    let (source, root) = (tempfile::tempdir().unwrap(), site.make_folder("../installed"));
    let mut clone = Command::new("git");
    clone.args(["clone", "--quiet", env!("CARGO_MANIFEST_DIR")]).arg(source.path()).succeeds();

    let url = format!("file://{}", source.path().display());
    let mut install = Command::new(env!("CARGO"));
    install.args(["install", "--quiet", "--locked", "--git", &url, "ravelin", "--root"]).arg(&root);
    // In a shared target folder, cargo would take an earlier build for this one.
    install.arg("--target-dir").arg(source.path().join("target"));
    assert!(install.status().unwrap().success());
    source.close().unwrap();

    site.binary = root.join("bin/ravelin");
    for platform in [Platform::Seccomp, Platform::Ptrace] {
        site.platform = platform;
        assert!(site.sandbox(&[], &["uname", "-r"]).succeeds().contains("ravelin"));
    }
}
