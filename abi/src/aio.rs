//! Asynchronous I/O: io_submit(2).

use crate::{Fd, GuestAddr};

flags! {
    /// With `NOTIFIES`, completion is counted in an eventfd.
    RequestFlags {
        NOTIFIES = 1,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    Sync,
    SyncData,
    Poll,
    ReadVector,
    WriteVector,
}

impl Operation {
    pub fn from_raw(number: u16) -> Option<Self> {
        use Operation::*;
        let numbered = [
            (0, Read),
            (1, Write),
            (2, Sync),
            (3, SyncData),
            (5, Poll),
            (7, ReadVector),
            (8, WriteVector),
        ];
        numbered.into_iter().find_map(|(known, operation)| (known == number).then_some(operation))
    }
}

layouts! {
    /// `struct iocb`.
    pub struct Request {
        pub data: u64,
        pub key: u32,
        pub transfer_flags: u32,
        pub operation: u16,
        pub priority: u16,
        pub fd: Fd,
        /// For a poll, the events.
        pub buffer: GuestAddr,
        pub len: u64,
        pub offset: i64,
        pub reserved: u64,
        pub flags: u32,
        pub event_fd: Fd,
    }

    /// `struct io_event`.
    #[derive(Default)]
    pub struct Completion {
        pub data: u64,
        pub request: GuestAddr,
        pub result: i64,
        pub second_result: i64,
    }

    /// What comes before the completions in a context's ring. Programs read it.
    #[derive(Default)]
    pub struct RingHeader {
        pub id: u32,
        pub slots: u32,
        pub head: u32,
        pub tail: u32,
        pub magic: u32,
        pub compatible_features: u32,
        pub incompatible_features: u32,
        pub size: u32,
    }
}
