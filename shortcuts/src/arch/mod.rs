//! What differs between processors.

mod x86_64;

pub use x86_64::*;
