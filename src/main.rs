//! The entry point, and what keeps the loading of this program short, since every sandbox pays for it.

// Before a Rust `main`, the standard library reads `/proc/self/maps` and maps a signal stack, only to
// word a stack overflow. Without that `main`, it still finds the arguments if the C library is GNU's.
#![cfg_attr(target_env = "gnu", no_main)]

#[cfg(target_env = "gnu")]
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    ravelin::main()
}

#[cfg(not(target_env = "gnu"))]
fn main() {
    ravelin::main()
}

/// What the standard library would take from two more shared libraries, `libgcc_s` and `libm`.
#[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
mod linked_in {
    #[link(name = "gcc_eh", kind = "static", modifiers = "+whole-archive")]
    unsafe extern "C" {}

    #[unsafe(no_mangle)]
    extern "C" fn exp(x: f64) -> f64 {
        libm::exp(x)
    }

    #[unsafe(no_mangle)]
    extern "C" fn log2(x: f64) -> f64 {
        libm::log2(x)
    }

    #[unsafe(no_mangle)]
    extern "C" fn pow(x: f64, y: f64) -> f64 {
        libm::pow(x, y)
    }
}
