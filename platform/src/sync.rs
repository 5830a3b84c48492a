//! The platform's locks, and the order in which they are taken, which debug builds check.
//!
//! All of them rank above the locks of the Sentry and of the `kvm` platform, which call this crate
//! with locks held. The only calls out of this crate under a lock go to the
//! [`ProcfsProxy`](crate::ProcfsProxy), which therefore must take no lock of the Sentry's.

use ravelin_sync::Layer;

pub type Mutex<T, const RANK: u8 = { rank::LEAF }> = ravelin_sync::Mutex<T, RANK>;
pub type RwLock<T> = ravelin_sync::RwLock<T, { rank::LEAF }>;

/// The lock order: outermost first. The first four are held while a stub makes host syscalls for
/// the Sentry, but never while guest code runs.
pub mod rank {
    ravelin_sync::ranks! {
        Platform:
        /// Held while the first template of the `seccomp` platform starts.
        FIRST_TEMPLATE,
        /// Held while a template forks.
        TEMPLATES,
        /// Held while host syscalls use a stub's descriptor for mapping, or its scratch page.
        STUB_FILE,
        /// Held while a file is in flight to a stub of the `ptrace` platform.
        HANDOVER,
        /// The supervisor's tables of stubs and threads.
        REGISTRY,
        /// The host syscalls that one stub thread may make.
        PERMITS,
        /// No lock is taken while one of these is held.
        LEAF,
    }
}

/// In debug builds, panics if this thread holds a lock of this crate. Call it before a sleep of
/// unknown length.
#[track_caller]
pub fn assert_may_sleep() {
    ravelin_sync::assert_none_held_from(Layer::Platform);
}
