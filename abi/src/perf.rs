//! Performance counters: perf_event_open(2).

pub const TYPE_SOFTWARE: u32 = 1;

pub const COUNT_CPU_CLOCK: u64 = 0;
pub const COUNT_TASK_CLOCK: u64 = 1;
pub const COUNT_CONTEXT_SWITCHES: u64 = 3;
pub const COUNT_DUMMY: u64 = 9;

pub const IOC_ENABLE: u32 = 0x2400;
pub const IOC_DISABLE: u32 = 0x2401;
pub const IOC_RESET: u32 = 0x2403;
pub const IOC_ID: u32 = 0x8008_2407;

flags! {
    /// The flags of the call.
    PerfFlags {
        NO_GROUP = 1 << 0,
        OUTPUT = 1 << 1,
        CGROUP = 1 << 2,
        CLOEXEC = 1 << 3,
    }

    /// What a read gives beside the count.
    ReadFormat {
        TIME_ENABLED = 1 << 0,
        TIME_RUNNING = 1 << 1,
        ID = 1 << 2,
        GROUP = 1 << 3,
        LOST = 1 << 4,
    }
}

layouts! {
    /// `perf_event_attr`.
    pub struct PerfAttr {
        pub kind: u32,
        pub size: u32,
        pub config: u64,
        pub sample_period: u64,
        pub sample_type: u64,
        pub read_format: u64,
        pub options: u64,
        /// These only steer sampling and hardware.
        pub rest: [u64; 11],
    }
}

impl PerfAttr {
    pub const FIRST_SIZE: u32 = 64;

    pub const DISABLED: u64 = 1 << 0;
    pub const INHERIT: u64 = 1 << 1;
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    pub const ENABLE_ON_EXEC: u64 = 1 << 12;
    pub const INHERIT_THREAD: u64 = 1 << 35;
    pub const REMOVE_ON_EXEC: u64 = 1 << 36;
    pub const RESERVED: u64 = u64::MAX << 38;

    pub const fn has(&self, option: u64) -> bool {
        self.options & option != 0
    }
}
