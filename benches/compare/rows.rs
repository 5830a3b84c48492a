//! All that is measured, table by table.

use crate::load::Load;
use crate::target::Writes;

/// A name and a title.
pub type Row = (&'static str, &'static str);

pub struct Group {
    /// Selects all of its rows, and marks its place in a page.
    pub name: &'static str,
    pub title: &'static str,
    pub method: Method,
    pub loads: &'static [Load],
    pub rows: &'static [Row],
}

impl Group {
    /// Whether `pattern`, which is `TABLE`, `ROW` or `TABLE/ROW`, names this row.
    pub fn matches(&self, row: &str, pattern: &str) -> bool {
        pattern == self.name || pattern == row || pattern.split_once('/') == Some((self.name, row))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// By `guest/syscalls.c`, in microseconds.
    Syscalls,
    /// The context switches and host syscalls of `guest/syscalls.c`.
    Counts,
    /// By `guest/work.sh` or `guest/threads.c`, in milliseconds.
    Work,
    /// By `guest/folder.sh`, in milliseconds.
    Folder(Writes),
    /// By `guest/scale.c`, at a tenth of the size and at the whole.
    Scale,
    /// `diff` and `apply`, in milliseconds.
    Review,
    Throughput,
    Secret,
    Start,
    Container,
    PodStart,
    PodMemory,
    Serve,
    Interpreter,
    Images,
    Pull,
    Lasting,
    Snapshots,
    Memory,
    Density,
    Crowd,
}

/// The number with which a title starts: the size of a row that has one.
pub fn size(title: &str) -> usize {
    let digits = title.chars().filter(|&it| it != ',').map_while(|it| it.to_digit(10));
    digits.fold(0, |number, digit| number * 10 + digit as usize)
}

const SYSCALLS: &[Row] = &[
    ("read", "Read 1 byte of /dev/zero"),
    ("pread", "pread 4 KiB of a host file"),
    ("stat", "stat a host file five levels deep"),
    ("open", "open and close it"),
    ("pipe", "Pipe ping-pong between processes"),
    ("tcp", "Loopback TCP ping-pong"),
    ("mmap", "Map, touch and unmap 256 KiB"),
    ("thread", "Create and join a thread"),
    ("fork", "Fork and wait"),
    ("exec", "Fork, exec true and wait"),
];

const FOLDER_JOBS: &[Row] = &[
    ("git", "git add, commit and clone"),
    ("tar", "tar piped to tar, four times"),
    ("gcc", "gcc on 16 files, two jobs"),
    ("sqlite", "300 SQLite commits"),
    ("copy", "Copy and remove a tree, four times"),
];

pub const GROUPS: &[Group] = &[
    Group {
        name: "syscalls",
        title: "Syscalls, µs",
        method: Method::Syscalls,
        loads: &[Load::Idle, Load::Busy],
        rows: SYSCALLS,
    },
    Group {
        name: "counts",
        title: "Context switches / host syscalls, for each operation",
        method: Method::Counts,
        loads: &[Load::Idle],
        rows: SYSCALLS,
    },
    Group {
        name: "work",
        title: "Real work, ms",
        method: Method::Work,
        loads: &[Load::Idle, Load::Busy, Load::Crowd],
        rows: &[
            ("python", "Six Python starts with large imports"),
            ("shell", "120 shell pipelines"),
            ("gcc", "gcc on 16 files, two jobs"),
            ("git", "git add, commit and clone"),
            ("grep", "grep -r over /usr/include"),
            ("tar", "tar piped to tar"),
            ("sqlite", "4,000 SQLite commits"),
            ("redis", "redis-benchmark on loopback"),
        ],
    },
    Group {
        name: "overlay",
        title: "Copy-on-write, ms",
        method: Method::Folder(Writes::CopyOnWrite),
        loads: &[Load::Idle],
        rows: FOLDER_JOBS,
    },
    Group {
        name: "rw",
        title: "Through --rw, ms",
        method: Method::Folder(Writes::Through),
        loads: &[Load::Idle],
        rows: FOLDER_JOBS,
    },
    Group {
        name: "parallel",
        title: "Parallel work, ms",
        method: Method::Work,
        loads: &[Load::Idle, Load::Busy, Load::Crowd],
        rows: &[
            ("locks", "Five threads at one locked queue"),
            ("go", "A Go service and its 16 clients"),
            ("javac", "javac on eight files"),
            ("regrtest", "CPython's tests, four workers"),
        ],
    },
    Group {
        name: "more",
        title: "More work, ms",
        method: Method::Work,
        loads: &[Load::Idle, Load::Busy, Load::Crowd],
        rows: &[
            ("pip", "pip install of a local wheel"),
            ("npm", "npm install of 30 local tarballs"),
            ("cargo", "cargo build of five crates"),
            ("nginx", "nginx under wrk, 10,000 requests"),
            ("compute", "Pure computation"),
        ],
    },
    Group {
        name: "scale",
        title: "Scale, µs for each",
        method: Method::Scale,
        loads: &[Load::Idle],
        rows: &[
            ("threads", "1,000 threads"),
            ("processes", "1,000 processes"),
            ("epoll", "10,000 descriptors in one epoll"),
            ("mappings", "50,000 mappings"),
            ("files", "200,000 files in a folder"),
            ("large-fork", "2,048 MB of a process that forks"),
        ],
    },
    Group {
        name: "review",
        title: "Kept changes, ms",
        method: Method::Review,
        loads: &[Load::Idle],
        rows: &[
            ("diff", "100,000 new files: git diff --no-index, or diff"),
            ("apply", "100,000 new files: cp -a, or apply"),
        ],
    },
    Group {
        name: "iperf3",
        title: "Throughput, Gbit/s",
        method: Method::Throughput,
        loads: &[Load::Idle],
        rows: &[("in", "iperf3 through --publish, in"), ("out", "The same, out")],
    },
    Group {
        name: "secret",
        title: "A download over TLS, ms",
        method: Method::Secret,
        loads: &[Load::Idle],
        rows: &[("http1.1", "500 MB by HTTP/1.1"), ("http2", "500 MB by HTTP/2")],
    },
    Group {
        name: "start",
        title: "Start-up, ms",
        method: Method::Start,
        loads: &[Load::Idle],
        rows: &[("start", "Run true, start to exit")],
    },
    Group {
        name: "images",
        title: "A stored image, ms",
        method: Method::Images,
        loads: &[Load::Idle],
        rows: &[("image", "Start, run true and exit")],
    },
    Group {
        name: "pull",
        title: "A pull into an empty store, ms",
        method: Method::Pull,
        loads: &[Load::Idle],
        rows: &[
            ("pull-small", "BusyBox, in one layer"),
            ("pull", "Python, GCC and Perl, in three layers"),
        ],
    },
    Group {
        name: "lasting",
        title: "A lasting sandbox, ms",
        method: Method::Lasting,
        loads: &[Load::Idle],
        rows: &[("join", "Run true, start to exit"), ("edit", "Run a shell that writes a file")],
    },
    Group {
        name: "snapshots",
        title: "Python with a large heap, ms",
        method: Method::Snapshots,
        loads: &[Load::Idle],
        rows: &[
            ("restore", "200 MB: restore and answer, against a cold do"),
            ("restore-large", "2,000 MB: the same"),
            ("save", "200 MB: save, against a plain write"),
            ("forks", "200 MB: 100 forks answer, against 100 cold starts and a save"),
            ("idle-fork", "200 MB"),
        ],
    },
    Group {
        name: "container",
        title: "An OCI container, ms",
        method: Method::Container,
        loads: &[Load::Idle],
        rows: &[("container", "run of true, start to exit")],
    },
    Group {
        name: "pod",
        title: "A pod of two containers, ms",
        method: Method::PodStart,
        loads: &[Load::Idle],
        rows: &[("pod", "create and start of each, until both answer")],
    },
    Group {
        name: "pod-memory",
        title: "PSS of each pod, MB",
        method: Method::PodMemory,
        loads: &[Load::Idle],
        rows: &[("pod-memory", "20 idle pods")],
    },
    Group {
        name: "serve",
        title: "The API, ms",
        method: Method::Serve,
        loads: &[Load::Idle],
        rows: &[("serve", "Create, and run bash -lc true")],
    },
    Group {
        name: "interpreter",
        title: "The code interpreter, ms",
        method: Method::Interpreter,
        loads: &[Load::Idle],
        rows: &[("interpreter", "From nothing to the result of a cell that uses pandas")],
    },
    Group {
        name: "memory",
        title: "PSS of each, MB",
        method: Method::Memory,
        loads: &[Load::Idle],
        rows: &[("memory", "20 idle sandboxes")],
    },
    Group {
        name: "density",
        title: "Many at once",
        method: Method::Density,
        loads: &[Load::Idle],
        rows: &[("density", "500 sandboxes")],
    },
    Group {
        name: "crowd",
        title: "Many in one server",
        method: Method::Crowd,
        loads: &[Load::Idle],
        rows: &[("crowd", "1,000 sandboxes")],
    },
];
