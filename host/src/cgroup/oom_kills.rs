//! The host's count of the processes that it has killed for want of memory. A victim sees only a
//! `SIGKILL`, so a rise in this count is the one sign of the cause.

use std::fs;
use std::path::{Path, PathBuf};

use super::pools::{OwnGroups, field};

/// The default counts none.
#[derive(Default)]
pub struct OomKills {
    file: PathBuf,
    /// The kills that came before the watch, or that have been attributed to a process.
    explained: u64,
}

impl OomKills {
    /// Counts from now on: in this process's control group, or else on the whole host.
    pub fn watch(groups: &OwnGroups) -> Self {
        let own = groups.lineage("memory").into_iter();
        let names = ["memory.events", "memory.oom_control"];
        let files = own.flat_map(|it| names.map(|name| it.join(name)));
        let mut files = files.chain(["/proc/vmstat".into()]);
        files.find_map(|file| Some(Self { explained: count(&file)?, file })).unwrap_or_default()
    }

    /// Says whether a kill has yet to be attributed to a process, and counts that kill as attributed.
    pub fn explain_one(&mut self) -> bool {
        let is_new = count(&self.file).is_some_and(|count| count > self.explained);
        self.explained += u64::from(is_new);
        is_new
    }
}

fn count(file: &Path) -> Option<u64> {
    field(&fs::read_to_string(file).ok()?, "oom_kill")
}
