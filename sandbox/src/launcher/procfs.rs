//! The procfs proxy: measures stubs for the Sentry, which has no host `/proc`, and opens a few files about them.
//!
//! The Sentry names a stub by its id in the Sentry's pid namespace. The launcher answers only for
//! children of the Sentry, so a question tells nothing about any other process. It holds a
//! process's folder open from that check on, so the id cannot come to name another meanwhile.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use ravelin_host::Child;
use rustix::fs::{Mode, OFlags};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::proxies::launcher::{Answer, Questions, Topic};
use crate::proxies::resident::{self, last_number};

const MAX_KNOWN: usize = 1 << 16;
/// Beyond this many, the scores of containers that have ended are forgotten.
const MAX_SCORES: usize = 64;

/// A sandbox's host processes, as the host's `/proc` shows them.
pub struct Processes {
    pub(super) sentry: i32,
    /// The launcher's other children that work for the guest: the gofers and the signal proxy.
    pub(super) helpers: Vec<i32>,
    /// The launcher's id for each stub thread, by the Sentry's id. Ids are reused, so this is only a hint.
    known: HashMap<i32, i32>,
    /// The `oom_score_adj` that a stub had before it was protected, by the stub's control groups. Each
    /// container of a pod has its own.
    stub_scores: HashMap<String, String>,
}

/// A thread's folder in the host's `/proc`.
pub struct Folder {
    pub id: i32,
    file: File,
    status: String,
}

impl Processes {
    /// From now on the launcher works in the host's `/proc`, which it keeps if it changes its root.
    pub fn new(sentry: i32, helpers: Vec<i32>) -> Self {
        let _ = std::env::set_current_dir("/proc");
        Self { sentry, helpers, known: HashMap::new(), stub_scores: HashMap::new() }
    }

    pub fn answer(&mut self, stub: i32, topic: Topic, sentry: &Questions) {
        let Some(stub) = self.stub(stub) else { return sentry.offer(&Answer::new()) };
        let (numbers, file) = match topic {
            Topic::Resident => return stub.send_resident(sentry),
            Topic::ThreadTime(thread) => (self.thread_time(&stub, thread), None),
            Topic::ThreadCount => (stub.number("Threads:").map(|count| vec![count]), None),
            Topic::Group => (Some(self.newest_stubs()), None),
            Topic::ProtectFromOom(is_protected) => {
                self.protect_stub(&stub, is_protected);
                (None, None)
            }
            Topic::Write(to, bytes) => (stub.write_as_tracer(to, &bytes).map(|()| vec![1]), None),
            Topic::Memory => (None, stub.open("mem", OFlags::RDWR)),
            Topic::Pages => (None, without_admin(|| stub.open("pagemap", OFlags::RDONLY))),
            Topic::Mappings => (None, stub.open("smaps", OFlags::RDONLY)),
        };
        match file {
            Some(file) => _ = sentry.try_send(&Answer::new(), &[file.as_fd()]),
            None => sentry.offer(&numbers.unwrap_or_default()),
        }
    }

    /// Gives a stub the Sentry's `oom_score_adj`, or else that of the other stubs again.
    fn protect_stub(&mut self, stub: &Folder, is_protected: bool) {
        const FILE: &str = "oom_score_adj";
        let groups = stub.read("cgroup").unwrap_or_default();
        if self.stub_scores.len() > MAX_SCORES && !self.stub_scores.contains_key(&groups) {
            let in_use = HashSet::<_>::from_iter(self.stubs().filter_map(|it| it.read("cgroup")));
            self.stub_scores.retain(|groups, _| in_use.contains(groups));
        }
        let score = if is_protected {
            let sentrys = fs::read_to_string(format!("{}/{FILE}", self.sentry)).ok();
            let own = stub.read(FILE).filter(|own| Some(own) != sentrys.as_ref());
            self.stub_scores.extend(own.map(|own| (groups, own)));
            sentrys
        } else {
            self.stub_scores.get(&groups).cloned()
        };
        if let Some((score, mut file)) = score.zip(stub.open(FILE, OFlags::WRONLY)) {
            let _ = file.write_all(score.as_bytes());
        }
    }

    pub(super) fn stub(&mut self, inner_id: i32) -> Option<Folder> {
        let sentry = self.sentry;
        self.find(inner_id, || children(sentry))
    }

    /// The Sentry's ids of as many stubs as fit in an answer. All stubs are in one process group.
    fn newest_stubs(&self) -> Answer {
        self.stubs().rev().filter_map(|it| it.number("NSpid:")).take(1000).collect()
    }

    pub(super) fn stubs(&self) -> impl DoubleEndedIterator<Item = Folder> {
        children(self.sentry).into_iter().filter_map(|id| Folder::of_child(self.sentry, id))
    }

    fn thread_time(&mut self, stub: &Folder, inner_id: i32) -> Option<Answer> {
        let thread = self.find(inner_id, || numbers_in(format!("{}/task", stub.id)))?;
        Some(vec![thread.read("schedstat")?.split(' ').next()?.parse().ok()?])
    }

    /// Gives nothing unless `inner_id` is a thread of a child of the Sentry.
    fn find(&mut self, inner_id: i32, candidates: impl FnOnce() -> Vec<i32>) -> Option<Folder> {
        let sentry = self.sentry;
        let open = |id| {
            let folder = Folder::of_child(sentry, id)?;
            Some((folder.number("NSpid:")? as i32, folder))
        };
        let hint = self.known.get(&inner_id).and_then(|&id| open(id));
        if let Some((_, folder)) = hint.filter(|&(found, _)| found == inner_id) {
            return Some(folder);
        }
        if self.known.len() > MAX_KNOWN {
            self.known.clear();
        }
        // The newest process is the likeliest match.
        candidates().into_iter().rev().filter_map(open).find_map(|(found, folder)| {
            self.known.insert(found, folder.id);
            (found == inner_id).then_some(folder)
        })
    }
}

impl Folder {
    /// Returns `None` unless `id` is a thread of a child of `parent`.
    pub fn of_child(parent: i32, id: i32) -> Option<Self> {
        let file = File::open(id.to_string()).ok()?;
        let folder = Self { id, file, status: String::new() };
        let folder = Self { status: folder.read("status")?, ..folder };
        (folder.number("PPid:") == Some(parent as u64)).then_some(folder)
    }

    fn open(&self, name: &str, access: OFlags) -> Option<File> {
        let opened = rustix::fs::openat(&self.file, name, access | OFlags::CLOEXEC, Mode::empty());
        opened.ok().map(File::from)
    }

    pub fn read(&self, name: &str) -> Option<String> {
        resident::read(&self.open(name, OFlags::RDONLY)?)
    }

    /// The last number in a line of `status`.
    pub fn number(&self, label: &str) -> Option<u64> {
        last_number(&self.status, label)
    }

    pub fn number_in(&self, file: &str, label: &str) -> Option<u64> {
        last_number(&self.read(file)?, label)
    }

    /// Traces from a forked child, which detaches by exiting and so need not stop the stub.
    fn write_as_tracer(&self, to: u64, bytes: &[u8]) -> Option<()> {
        // The launcher of a container has a pid namespace of its own, between that of `/proc` and the
        // Sentry's.
        let ids = |status: &str| -> Option<Vec<libc::pid_t>> {
            let line = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
            Some(line.split_whitespace().flat_map(str::parse).collect())
        };
        let depth = ids(&fs::read_to_string("self/status").ok()?)?.len();
        let pid = *ids(&self.status)?.get(depth.checked_sub(1)?)?;
        let memory = self.open("mem", OFlags::WRONLY)?;
        let write = |_| {
            // SAFETY: with no options, the request takes no pointers.
            let is_tracer = unsafe { libc::ptrace(libc::PTRACE_SEIZE, pid, 0_usize, 0_usize) } == 0;
            u8::from(!(is_tracer && memory.write_all_at(bytes, to).is_ok()))
        };
        Child::fork(&[], write).ok()?.join().ok()?.success().then_some(())
    }

    fn send_resident(&self, sentry: &Questions) {
        let [status, stat] = ["status", "stat"].map(|name| self.open(name, OFlags::RDONLY));
        let figures = || resident::figures(&self.status, &resident::read(stat.as_ref()?)?);
        let figures = figures().map(Answer::from).unwrap_or_default();
        let files = Vec::from_iter(status.iter().chain(&stat).map(File::as_fd));
        // The user may have too many descriptors in flight.
        if sentry.try_send(&figures, &files).is_err() {
            sentry.offer(&figures);
        }
    }
}

/// The Sentry's children, or all processes on a host that does not list children. Its first thread
/// has started the template, and is the parent of every later stub too.
fn children(sentry: i32) -> Vec<i32> {
    match fs::read_to_string(format!("{sentry}/task/{sentry}/children")) {
        Ok(list) => list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect(),
        Err(_) => numbers_in(".".into()),
    }
}

fn numbers_in(folder: String) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect()
}

/// A `pagemap` that was opened with `CAP_SYS_ADMIN` would show the Sentry physical addresses.
fn without_admin(open: impl FnOnce() -> Option<File>) -> Option<File> {
    let held = capabilities(None).ok()?;
    let effective = held.effective - CapabilitySet::SYS_ADMIN;
    set_capabilities(None, CapabilitySets { effective, ..held }).ok()?;
    let file = open();
    set_capabilities(None, held).ok().and(file)
}

#[test]
fn only_children_are_measured() {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    let mut shell = Command::new("sh");
    shell.args(["-c", "sh -c 'echo $$; exec cat'; true"]);
    let mut parent = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(parent.stdout.take().unwrap()).lines().next();
    let child = line.unwrap().unwrap().parse().unwrap();
    let mut processes = Processes::new(parent.id() as i32, Vec::new());
    let (launcher, sentry) = ravelin_host::channel().unwrap();
    processes.answer(child, Topic::Resident, &launcher);
    let (sizes, files) = sentry.receive_with().unwrap();
    assert!(sizes[1] <= sizes[0] && files.len() == 2);
    assert!(processes.stub(parent.id() as i32).is_none());
    parent.wait().unwrap();
    assert!(processes.stub(child).is_none());
}
