//! Private futexes, on the host.
//!
//! A thread waits either on the host or in the Sentry, and [`Waiters`] counts both kinds. A waiter
//! is counted before the futex word is read, and a waker reads the counts after it has changed the
//! word. The stub makes a wake-up itself unless somebody may be waiting in the Sentry.
//!
//! Only short waits stay on the host. The Sentry looks at a thread once in each [`PERIOD`], and
//! interrupts a wait that it has seen before. The stub then declines the call, and the Sentry
//! serves it afresh. So the Sentry alone keeps timeouts, and knows which threads are asleep. A
//! thread that is between the two queues is counted as moving, and a wake-up waits for it.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};
use core::time::Duration;

use crate::number::FUTEX;
use crate::{Call, guest};

pub const PERIOD: Duration = Duration::from_millis(2);
/// A wait is back in the Sentry by this time, so a shorter timeout must start there.
const LONGEST_WAIT: u64 = 2 * PERIOD.as_nanos() as u64;

const PRIVATE: u32 = 128;
const CLOCK_REALTIME: u32 = 256;
pub const WAIT: u32 = PRIVATE;
pub const WAKE: u32 = PRIVATE | 1;
const WAIT_BITSET: u32 = PRIVATE | 9;
const WAIT_BITSET_REALTIME: u32 = WAIT_BITSET | CLOCK_REALTIME;
const WAKE_BITSET: u32 = PRIVATE | 10;
const EAGAIN: i64 = 11;

/// How many threads of an address space wait on its private futexes, by a hash of the address. A
/// thread is added to each of a bucket's counts before it is taken from the one above.
#[repr(C)]
pub struct Waiters([Bucket; 128]);

#[repr(C)]
pub struct Bucket {
    pub on_host: AtomicU16,
    pub moving: AtomicU16,
    pub in_sentry: AtomicU16,
}

impl Waiters {
    pub fn bucket(&self, address: u64) -> &Bucket {
        /// 2⁶⁴ divided by the golden ratio.
        const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;
        &self.0[(address.wrapping_mul(SCATTER) >> 57) as usize]
    }
}

/// One thread's waits on the host.
#[repr(C)]
#[derive(Default)]
pub struct Wait {
    is_allowed: AtomicU32,
    /// Goes up at the start and at the end of each wait, so it is odd during one.
    sequence: AtomicU32,
    address: AtomicU64,
    /// The monotonic time at which an interrupted wait with a timeout began, or zero.
    interrupted_since: AtomicU64,
    /// How many threads the stub woke before it declined the rest of a wake-up.
    already_woken: AtomicU32,
}

/// What the Sentry has seen of a thread's waits.
#[derive(Default)]
pub struct Watch(Option<u32>);

impl Wait {
    /// The Sentry must then call [`Self::is_overdue`] in each period, for as long as it
    /// [`Self::needs_watching`].
    pub fn allow(&self) {
        self.is_allowed.store(1, SeqCst);
    }

    pub fn needs_watching(&self) -> bool {
        self.is_allowed.load(SeqCst) != 0 || self.address().is_some()
    }

    /// Whether the thread is in the same wait as at the last call, and must be interrupted. A thread
    /// that has waited for so long, or not at all, must make its next wait in the Sentry.
    pub fn is_overdue(&self, watch: &mut Watch) -> bool {
        let sequence = self.sequence.load(SeqCst);
        let is_unchanged = watch.0.replace(sequence) == Some(sequence);
        if is_unchanged {
            self.is_allowed.store(0, SeqCst);
        }
        is_unchanged && sequence % 2 == 1
    }

    /// The futex on which the thread is waiting.
    pub fn address(&self) -> Option<u64> {
        (self.sequence.load(SeqCst) % 2 == 1).then(|| self.address.load(Relaxed))
    }

    /// When the syscall began at which the thread has stopped, if it has waited on the host already.
    pub fn interrupted_since(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.interrupted_since.load(Relaxed))).filter(|it| !it.is_zero())
    }

    /// How many threads the wake-up at which the thread has stopped has woken on the host already.
    pub fn already_woken(&self) -> usize {
        self.already_woken.load(Relaxed) as usize
    }

    /// Must precede each run.
    pub fn forget_last_call(&self) {
        if self.interrupted_since().is_some() || self.already_woken() > 0 {
            self.interrupted_since.store(0, Relaxed);
            self.already_woken.store(0, Relaxed);
        }
    }
}

pub(crate) fn answer(call: &Call) -> Option<u64> {
    let [address, operation, value, timeout, _, bits] = call.args;
    guest::check(address, 4).filter(|()| address % 4 == 0)?;
    match (operation as u32, bits as u32) {
        (WAKE, _) | (WAKE_BITSET, 1..) => wake(call, address, value as i32),
        (operation @ WAIT, _) | (operation @ (WAIT_BITSET | WAIT_BITSET_REALTIME), u32::MAX) => {
            let now = if timeout == 0 { 0 } else { check_timeout(call, operation, timeout)? };
            wait(call, address, value as u32, now)
        }
        _ => None,
    }
}

/// Returns the time, unless the timeout is invalid or may expire while the thread is on the host.
fn check_timeout(call: &Call, operation: u32, timeout: u64) -> Option<u64> {
    const SECOND: u64 = 1_000_000_000;
    let (now, [seconds, nanos]) = (call.clock.read()?, guest::read::<[u64; 2]>(timeout)?);
    let start = match operation {
        WAIT => 0,
        WAIT_BITSET => now,
        _ => now.wrapping_add(call.clock.realtime_offset.load(Relaxed)),
    };
    let left = seconds.saturating_mul(SECOND).saturating_add(nanos).saturating_sub(start);
    (seconds as i64 >= 0 && nanos < SECOND && left > LONGEST_WAIT).then_some(now)
}

fn wake(call: &Call, address: u64, count: i32) -> Option<u64> {
    let (bucket, count) = (call.waiters.bucket(address), count.max(1) as u64);
    fence(SeqCst);
    // Those in the Sentry have mostly waited for longer, so they come first.
    if bucket.in_sentry.load(SeqCst) != 0 {
        return None;
    }
    let woken = match bucket.on_host.load(SeqCst) {
        0 => 0,
        _ => u64::try_from((call.host_call)(address, WAKE.into(), count, FUTEX)).ok()?,
    };
    if woken == count || (bucket.moving.load(SeqCst) == 0 && bucket.in_sentry.load(SeqCst) == 0) {
        return Some(woken);
    }
    call.lent.wait.already_woken.store(woken as u32, Relaxed);
    None
}

fn wait(call: &Call, address: u64, expected: u32, now: u64) -> Option<u64> {
    let (own, bucket) = (&call.lent.wait, call.waiters.bucket(address));
    if guest::read::<u32>(address)? != expected {
        return Some(-EAGAIN as u64);
    }
    own.address.store(address, Relaxed);
    own.sequence.fetch_add(1, SeqCst);
    bucket.on_host.fetch_add(1, SeqCst);
    // Checked after the wait has been announced, since the Sentry stops watching in the other order.
    let result = (own.is_allowed.load(SeqCst) != 0)
        .then(|| (call.host_call)(address, WAIT.into(), expected.into(), FUTEX));
    bucket.on_host.fetch_sub(1, SeqCst);
    own.sequence.fetch_add(1, SeqCst);
    if result? == 0 || result? == -EAGAIN {
        return Some(result? as u64);
    }
    own.interrupted_since.store(now, Relaxed);
    None
}
