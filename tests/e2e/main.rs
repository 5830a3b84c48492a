//! End-to-end tests of the `ravelin` binary, one module a subject.

#[macro_use]
mod harness;

mod asking;
mod audit;
mod bad_input;
mod changes;
mod command_line;
mod doctor;
mod edges;
mod exhaustion;
mod files;
mod hooks;
mod host;
mod install;
mod isolation;
mod kills;
mod kvm;
mod limits;
mod loopback;
mod mounts;
mod outside;
mod policy;
mod processes;
mod programs;
mod publish;
mod serve;
mod servers;
mod streams;
mod takeover;
mod terminal;
mod watching;
mod wild;
mod window;
