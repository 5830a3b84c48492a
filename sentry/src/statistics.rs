//! Where a sandbox's time in the kernel goes, syscall by syscall: `--stats`.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use ravelin_abi::Errno;
use ravelin_abi::arch::Sysno;

use crate::CurrentTask;
use crate::sync::Mutex;

/// Shows as a table, with the most work first.
#[derive(Default)]
pub struct Statistics(Mutex<BTreeMap<&'static str, Counters>>);

#[derive(Clone, Copy, Default)]
struct Counters {
    calls: u64,
    errors: u64,
    /// The calls that came from a patched site, and so without a trap.
    patched: u64,
    /// The calls that a stub has answered, which are all from patched sites.
    in_stub: u64,
    /// From the start of a call to its end, less `blocked`.
    working: Duration,
    blocked: Duration,
}

impl Statistics {
    /// Counts the syscall at which `task` has stopped, and which `serve` serves.
    #[cold]
    pub(crate) fn count(&self, task: &CurrentTask, is_patched: bool, serve: impl FnOnce()) {
        let call = Sysno::new(task.registers().syscall_number() as usize);
        let start = Instant::now();
        task.blocked.take();
        serve();
        let (elapsed, blocked) = (start.elapsed(), task.blocked.take());
        let one = Counters {
            calls: 1,
            errors: Errno::check(task.registers().result()).is_err().into(),
            patched: is_patched.into(),
            in_stub: 0,
            working: elapsed.saturating_sub(blocked),
            blocked,
        };
        self.0.lock().entry(call.map_or("unknown", |it| it.name())).or_default().add(&one);
    }

    /// Counts the syscalls that a stub says it has answered: each number, and how often.
    #[cold]
    pub(crate) fn count_in_stub(&self, counts: impl Iterator<Item = (u64, u32)>) {
        for (number, count) in counts.filter(|&(_, count)| count > 0) {
            let (name, calls) = (Sysno::from(number as u32).name(), count.into());
            let more = Counters { calls, patched: calls, in_stub: calls, ..Counters::default() };
            self.0.lock().entry(name).or_default().add(&more);
        }
    }
}

impl Counters {
    fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.errors += other.errors;
        self.patched += other.patched;
        self.in_stub += other.in_stub;
        self.working += other.working;
        self.blocked += other.blocked;
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows: Vec<_> = self.0.lock().clone().into_iter().collect();
        rows.sort_by_key(|(_, counters)| std::cmp::Reverse(counters.working));
        let mut total = Counters::default();
        rows.iter().for_each(|(_, counters)| total.add(counters));

        let calls = "syscall                     calls    errors patched";
        writeln!(f, "{calls}    work ms   µs each blocked ms in stub")?;
        for (name, counters) in rows.into_iter().chain([("total", total)]) {
            let Counters { calls, errors, patched, in_stub, .. } = counters;
            let [working, blocked] =
                [counters.working, counters.blocked].map(|it| it.as_secs_f64() * 1e3);
            let [patched, in_stub] = [patched, in_stub].map(|part| part * 100 / calls.max(1));
            let each = working * 1e3 / calls.max(1) as f64;
            writeln!(
                f,
                "{name:<23} {calls:>9} {errors:>9} {patched:>6}% {working:>10.2} {each:>9.2} {blocked:>10.2} {in_stub:>6}%"
            )?;
        }
        Ok(())
    }
}
