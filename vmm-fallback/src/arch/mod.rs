//! What is specific to one kind of processor.

mod x86_64;

pub use x86_64::*;
