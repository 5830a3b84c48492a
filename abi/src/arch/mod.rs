//! What differs between processors.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
compile_error!("Ravelin runs on x86-64 Linux only");

mod x86_64;
pub use x86_64::*;
