//! Tests of the OCI runtime: by itself on bundles, and under the real engines.

#[macro_use]
#[path = "../e2e/harness.rs"]
#[allow(dead_code, unused_macros, reason = "the rest is for the other end-to-end tests")]
mod harness;
#[path = "../e2e/window.rs"]
#[allow(dead_code, reason = "the rest is for the other end-to-end tests")]
mod window;

#[path = "../e2e/images/archive.rs"]
#[allow(dead_code, reason = "the rest is for the other end-to-end tests")]
mod archive;

mod activation;
mod bad_input;
mod building;
mod bundle;
mod cgroups;
mod checkpoints;
mod containerd;
mod cri;
mod daemon;
mod debian;
mod docker;
mod images;
mod install;
mod lifecycle;
mod network;
mod node;
mod podman;
mod pods;
mod registry;
mod saved_images;
mod settings;
mod twins;
mod unprivileged;
mod validation;
mod volumes;
