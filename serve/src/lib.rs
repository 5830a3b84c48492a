//! `ravelin serve`: sandboxes over HTTP, in the protocol of E2B's SDK.
//!
//! ```text
//! client ──HTTP──▶ server ──exec──▶ launcher ──fork──▶ Sentry, gofers
//!                    └────── a socket for each call ──────┘
//! ```
//!
//! Each sandbox is a [`ravelin_sandbox::Sandbox`], whose calls the server makes from its event loop.
//! `router` decides who may ask what. `api` has the routes that make and list sandboxes, `envd` those
//! about a sandbox's commands and files, and `proxy` passes requests to its ports. `lifecycle`
//! starts, pauses and ends each sandbox, and `store` has those that are on disk. `template` has the
//! operator's templates, `catalog` those that clients `build`, and `warm` runs their start commands.
//! `tenant` has what belongs to each API key, `cluster` has what several servers share,
//! and `replica` what each of them does so that they act as one.

mod api;
mod build;
mod catalog;
mod cluster;
mod config;
mod envd;
mod error;
mod header_rules;
mod http;
mod internal;
mod interpreter;
mod lifecycle;
mod listener;
mod log;
mod metrics;
mod options;
mod proxy;
mod replica;
mod room;
mod router;
mod run;
mod sandbox;
mod script;
mod secret;
mod server;
mod snapshots;
mod starter;
mod store;
mod sync;
mod template;
mod tenant;
mod transport;
mod vault;
mod visits;
mod volume_content;
mod volumes;
mod warm;
mod watched;

pub use self::options::Options;
pub use self::run::run;
