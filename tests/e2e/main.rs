//! End-to-end tests of the `ravelin` binary, one module a subject.

#[macro_use]
mod harness;

mod guest;
