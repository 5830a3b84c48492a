//! `loom` runs each test under many interleavings, and reports a wake-up that is lost as a deadlock.
//! No wait here has a timeout that could cover one up.
#![cfg(test)]

mod mailbox;
mod wait;

/// Tries every interleaving in which threads are preempted at most `LOOM_MAX_PREEMPTIONS` times.
fn check(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(model);
}
