//! Makes a libFuzzer program of a target. The targets are in the `fuzz` module of each crate.

#[macro_export]
macro_rules! fuzz {
    ($target:path) => {
        libfuzzer_sys::fuzz_target!(
            init: $target.sow(env!("CARGO_BIN_NAME")),
            |input: &[u8]| ($target.run)(input)
        );
    };
}
