//! All of a sandbox's host processes together: what they use, and which the host should kill first.
//!
//! Paths are relative to the host's `/proc`, which is the launcher's working directory.

use std::fs;
use std::time::Duration;

use ravelin_abi::time::TICKS_PER_SECOND;
use ravelin_host::OomScore;
use ravelin_sentry::limits::Accuracy;
use ravelin_spec::failure::{Failure, Result};

use super::procfs::{Folder, Processes};
use crate::proxies::resident::statistics;

/// About what the host's kernel takes for a thread, with its stack.
const THREAD_COST: u64 = 24 << 10;

/// The lowest usable `oom_score_adj`. At -1000, the host would stall rather than kill.
const SAFEST: i32 = -999;

impl Processes {
    /// The gofers and the Sentry, and then the stubs. The launcher and the audit writer are left out:
    /// they must not be starved by a guest, nor end with its control group.
    fn all(&self) -> impl Iterator<Item = Folder> {
        self.children().chain(self.stubs())
    }

    fn children(&self) -> impl Iterator<Item = Folder> {
        own_id().into_iter().flat_map(|own| {
            let ids = self.helpers.iter().chain([&self.sentry]);
            ids.filter_map(move |&id| Folder::of_child(own, id))
        })
    }

    /// The processes' ids, or `None` if `/proc` is of another pid namespace than the launcher.
    pub fn members(&self) -> Result<Option<Vec<i32>>> {
        let ids: Vec<_> = self.all().map(|it| it.id).collect();
        if !ids.contains(&self.sentry) {
            return Err(Failure::new(
                "cannot enforce the limits: /proc does not show the sandbox; mount one for this \
                 pid namespace",
            ));
        }
        Ok((own_id() == Some(std::process::id() as i32)).then_some(ids))
    }

    pub fn memory(&self, accuracy: Accuracy) -> u64 {
        let size = |process: Folder| {
            let kib = |label| process.number(label).unwrap_or(0);
            let exact = (accuracy == Accuracy::Exact)
                .then(|| process.number_in("smaps_rollup", "Pss_Anon:"));
            let private = exact.flatten().unwrap_or(kib("RssAnon:")) + kib("VmSwap:");
            // The Sentry's shared memory is the mailboxes.
            let shared = if process.id == self.sentry { kib("RssShmem:") } else { 0 };
            (private + shared + kib("VmPTE:")) * 1024 + kib("Threads:") * THREAD_COST
        };
        self.all().map(size).sum()
    }

    /// Includes the stubs that the Sentry has reaped. The Sentry is read first, so none counts twice.
    pub fn cpu_time(&self) -> Duration {
        const TIMES: [usize; 4] = [11, 12, 13, 14];
        let stats = self.all().filter_map(|it| it.read("stat"));
        let ticks: u64 = stats.flat_map(|stat| statistics(&stat, TIMES)).flatten().sum();
        Duration::from_secs(ticks) / TICKS_PER_SECOND as u32
    }

    /// Has a control group that is out of memory kill a stub, however large the Sentry is. A lower
    /// score for our own processes leaves the stubs' place among the host's as it was, but takes
    /// `CAP_SYS_RESOURCE`.
    pub fn protect_from_oom(&self) {
        self.put_ahead_of_ours(self.stubs());
    }

    /// For a container that joins a pod: gives its template the score of this process, and then does as
    /// [`Self::protect_from_oom`]. Returns the template's id on the host.
    pub fn adopt_template(&mut self, inner_id: i32) -> Result<i32> {
        let missing = || Failure::new("the pod's Sentry has made no stub for the container");
        let template = self.stub(inner_id).ok_or_else(missing)?;
        let id = template.id;
        own_id().and_then(score_of).map(|score| set_score(id, score));
        self.put_ahead_of_ours([template].into_iter());
        Ok(id)
    }

    fn put_ahead_of_ours(&self, stubs: impl Iterator<Item = Folder>) {
        let score = own_id().and_then(score_of).unwrap_or(0);
        let mut ours = self.children().map(|it| it.id).chain(own_id());
        if ours.try_for_each(|id| set_score(id, (score - 1000).max(SAFEST).min(score))).is_err() {
            let raised = (score + 1000).min(OomScore::LIKELIEST);
            let lower = stubs.filter(|it| score_of(it.id) < Some(raised));
            lower.for_each(|it| _ = set_score(it.id, raised));
        }
    }
}

fn score_of(id: i32) -> Option<i32> {
    fs::read_to_string(format!("{id}/oom_score_adj")).ok()?.trim().parse().ok()
}

fn set_score(id: i32, score: i32) -> std::io::Result<()> {
    fs::write(format!("{id}/oom_score_adj"), score.to_string())
}

fn own_id() -> Option<i32> {
    fs::read_link("self").ok()?.to_str()?.parse().ok()
}
