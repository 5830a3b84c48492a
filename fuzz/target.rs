//! What a fuzz target is. Each crate that has targets includes this file in its `fuzz` module, where
//! they can reach what is private, and runs them briefly as plain tests.

pub struct Target {
    /// Valid inputs, from which others are made.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics if the code under test does, or breaks a promise.
    pub run: fn(&[u8]),
}

impl Target {
    /// Writes the seeds where `cargo fuzz` keeps the corpus of `name`.
    #[cfg(fuzzing)]
    pub fn sow(&self, name: &str) {
        let Some(corpus) = std::env::args().skip(1).find(|it| !it.starts_with('-')) else { return };
        for (index, seed) in (self.seeds)().iter().enumerate() {
            // That fails if it is a single input that is to be run.
            let _ = std::fs::write(format!("{corpus}/{name}-{index}"), seed);
        }
    }

    /// Runs each seed, and `count` mutations of it.
    #[cfg(test)]
    pub fn exercise(&self, count: usize) {
        for seed in (self.seeds)() {
            (self.run)(&seed);
            mutations(&seed).take(count).for_each(|input| (self.run)(&input));
        }
    }
}

/// Copies of `original` with a few bytes changed and sometimes cut short, the same on every run.
#[cfg(test)]
pub fn mutations(original: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let mut state = 1_u64;
    let mut random = move |below: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % below
    };
    (0..20_000).map(move |_| {
        let mut bytes = original.to_vec();
        for _ in 0..=random(4) {
            let byte = &mut bytes[random(original.len())];
            *byte = [random(256) as u8, *byte ^ 1 << random(8), 0, 0xff][random(4)];
        }
        bytes.truncate(random(4 * original.len()));
        bytes
    })
}
