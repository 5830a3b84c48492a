//! This process's place in the order in which a host that is out of memory kills.

use std::fs::File;
use std::os::unix::fs::FileExt;

/// The open `oom_score_adj` of this process.
pub struct OomScore(File);

impl OomScore {
    /// The score of a process that is killed before any other.
    pub const LIKELIEST: i32 = 1000;

    /// Call this while the host's `/proc` is in reach.
    pub fn open() -> Option<Self> {
        File::options().read(true).write(true).open("/proc/self/oom_score_adj").ok().map(Self)
    }

    /// Makes this process, and the children that it starts, the likeliest to be killed. Dropping the
    /// result takes this process back, which needs no privilege. Its children keep the score.
    pub fn raise(self) -> Option<impl Drop> {
        struct Raised(File, Vec<u8>);
        impl Drop for Raised {
            fn drop(&mut self) {
                let _ = self.0.write_at(&self.1, 0);
            }
        }
        let mut before = [0; 8];
        let len = self.0.read_at(&mut before, 0).ok()?;
        self.0.write_at(Self::LIKELIEST.to_string().as_bytes(), 0).ok()?;
        Some(Raised(self.0, before[..len].into()))
    }
}
