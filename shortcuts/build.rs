//! Compiles this crate a second time, into the freestanding image that every stub maps.

use std::env;
use std::path::Path;
use std::process::Command;

#[path = "src/address.rs"]
mod address;

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-changed=link.ld");
    let from_cargo = |name| env::var(name).expect("Cargo sets this for a build script");
    let address = format!("-Wl,--defsym=ADDRESS={:#x}", address::ADDRESS);
    let link_args = ["-nostdlib", "-static", "-no-pie", &address, "-Tlink.ld"];
    let status = Command::new(from_cargo("RUSTC"))
        .args(["src/lib.rs", "--edition=2024", "--crate-type=bin", "--cfg=freestanding"])
        .args(["--target", &from_cargo("TARGET")])
        // The Sentry's half of each protocol is unused here.
        .args(["-Adead_code", "-Aunused_imports"])
        .args(["-Copt-level=s", "-Clto", "-Cpanic=abort"])
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(link_args.map(|arg| format!("-Clink-arg={arg}")))
        .arg("-Clink-arg=-Wl,--entry=answer,--build-id=none,--no-eh-frame-hdr,--oformat=binary")
        .arg("-o")
        .arg(Path::new(&from_cargo("OUT_DIR")).join("image"))
        .status();
    assert!(status.is_ok_and(|it| it.success()), "cannot compile the stub's shortcuts");
}
