//! All that is measured, table by table.

use crate::load::Load;

pub struct Group {
    /// Selects all of its rows, and marks its place in a page.
    pub name: &'static str,
    pub title: &'static str,
    pub method: Method,
    pub loads: &'static [Load],
    /// Each row's name and title.
    pub rows: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// By `guest/syscalls.c`, in microseconds.
    Syscalls,
    /// By `guest/work.sh` or `guest/threads.c`, in milliseconds.
    Work,
    /// By `guest/scale.c`, at a tenth of the size and at the whole.
    Scale,
    Throughput,
    Start,
    Container,
    Serve,
    Memory,
    Density,
}

/// The number with which a title starts: the size of a [`Method::Scale`] or [`Method::Density`] row.
pub fn size(title: &str) -> usize {
    let digits = title.chars().filter(|&it| it != ',').map_while(|it| it.to_digit(10));
    digits.fold(0, |number, digit| number * 10 + digit as usize)
}

pub const GROUPS: &[Group] = &[
    Group {
        name: "syscalls",
        title: "Syscalls, µs",
        method: Method::Syscalls,
        loads: &[Load::Idle, Load::Busy],
        rows: &[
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
        ],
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
        name: "more",
        title: "More work, ms",
        method: Method::Work,
        loads: &[Load::Idle, Load::Busy, Load::Crowd],
        rows: &[
            ("pip", "pip install of a local wheel"),
            ("npm", "npm install of 30 local tarballs"),
            ("cargo", "cargo build of five crates"),
            ("nginx", "nginx under wrk, 10,000 requests"),
            ("locks", "Five threads at one locked queue"),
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
        name: "iperf3",
        title: "Throughput, Gbit/s",
        method: Method::Throughput,
        loads: &[Load::Idle],
        rows: &[("in", "iperf3 through --publish, in"), ("out", "The same, out")],
    },
    Group {
        name: "start",
        title: "Start-up, ms",
        method: Method::Start,
        loads: &[Load::Idle],
        rows: &[("start", "Run true, start to exit")],
    },
    Group {
        name: "container",
        title: "An OCI container, ms",
        method: Method::Container,
        loads: &[Load::Idle],
        rows: &[("container", "run of true, start to exit")],
    },
    Group {
        name: "serve",
        title: "The API, ms",
        method: Method::Serve,
        loads: &[Load::Idle],
        rows: &[("serve", "Create, and run bash -lc true")],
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
];
