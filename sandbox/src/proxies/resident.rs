//! A stub's memory and page faults, from its `status` and `stat` in the host's `/proc`.
//!
//! With its first answer about a stub, the launcher passes these two files on. The Sentry keeps
//! those of a few stubs, and measures them again without a round trip.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use ravelin_platform::HostPid;
use rustix::process::{Resource, getrlimit};

/// In bytes, the size, its private part, its peak and the page tables. Then minor and major faults.
pub type Figures = [u64; 6];

/// The files of one process. Once it has ended they fail, whichever process has its id by then.
struct StubFiles {
    status: File,
    stat: File,
}

/// The files that the Sentry keeps. The default has room for none.
#[derive(Default)]
pub struct KeptFiles {
    stubs: Vec<(HostPid, StubFiles)>,
    most: usize,
}

/// Takes the texts of the two files.
pub fn figures(status: &str, stat: &str) -> Option<Figures> {
    let bytes = |label| Some(last_number(status, label)? * 1024);
    let [total, private, peak, tables] = ["VmRSS:", "RssAnon:", "VmHWM:", "VmPTE:"].map(bytes);
    let [minor_faults, major_faults] = statistics(stat, [7, 9]);
    Some([total?, private?, peak?, tables?, minor_faults?, major_faults?])
}

impl KeptFiles {
    /// Call this before the Sentry has its filter.
    pub fn new() -> Self {
        // Nearly all of the Sentry's descriptors are for the guest's files.
        let most = getrlimit(Resource::Nofile).current.map_or(u64::MAX, |all| all / 128).min(8);
        Self { stubs: Vec::new(), most: most as usize }
    }

    /// Gives nothing if the launcher must be asked.
    pub fn measure(&mut self, stub: HostPid) -> Option<Figures> {
        let index = self.stubs.iter().position(|&(id, _)| id == stub)?;
        let (_, StubFiles { status, stat }) = &self.stubs[index];
        let figures = read(status).and_then(|status| figures(&status, &read(stat)?));
        figures.is_none().then(|| self.stubs.swap_remove(index));
        figures
    }

    /// Only a stub that has ended gives way, or a sum over many would push out each before its turn.
    pub fn keep(&mut self, stub: HostPid, files: Vec<OwnedFd>) {
        // The host drops the descriptors for which the Sentry has no room.
        let Ok([status, stat]) = <[OwnedFd; 2]>::try_from(files) else { return };
        if self.stubs.len() == self.most {
            self.stubs.retain(|(_, files)| files.stat.read_at(&mut [0], 0).is_ok());
        }
        if self.stubs.len() < self.most {
            self.stubs.push((stub, StubFiles { status: status.into(), stat: stat.into() }));
        }
    }
}

/// All of a file of one record, such as `status`. The host renders it anew for a read from its start.
pub fn read(file: &File) -> Option<String> {
    let mut text = vec![0; 2048];
    loop {
        match file.read_at(&mut text, 0).ok()? {
            len if len == text.len() => text.resize(2 * len, 0),
            len => return str::from_utf8(&text[..len]).map(String::from).ok(),
        }
    }
}

/// The last number in the line that starts with `label`.
pub fn last_number(text: &str, label: &str) -> Option<u64> {
    let line = text.lines().find_map(|line| line.strip_prefix(label))?;
    line.split_whitespace().rev().find_map(|word| word.parse().ok())
}

/// Fields of `stat`, counted from the one after the name.
pub fn statistics<const N: usize>(stat: &str, indices: [usize; N]) -> [Option<u64>; N] {
    indices.map(|index| stat.rsplit_once(") ")?.1.split(' ').nth(index)?.parse().ok())
}

#[test]
fn kept_files_measure_afresh_and_give_way_once_their_process_has_ended() {
    use std::process::{Command, Stdio};

    let open = |pid: u32| {
        Vec::from(
            ["status", "stat"].map(|it| File::open(format!("/proc/{pid}/{it}")).unwrap().into()),
        )
    };
    let mut kept = KeptFiles { stubs: Vec::new(), most: 1 };
    let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let (first, second) = (HostPid(1), HostPid(2));
    kept.keep(first, open(child.id()));
    kept.keep(second, open(std::process::id()));
    assert!(kept.measure(first).is_some() && kept.measure(second).is_none());

    child.wait().unwrap();
    kept.keep(second, open(std::process::id()));
    assert!(kept.measure(first).is_none());
    let [.., faults_before, _] = kept.measure(second).unwrap();
    let touched = std::hint::black_box(vec![1_u8; 64 << 20]);
    let [_, private, .., faults, _] = kept.measure(second).unwrap();
    assert!(private > touched.len() as u64 / 2 && faults > faults_before);
}
