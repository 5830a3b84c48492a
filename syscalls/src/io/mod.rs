pub const TABLE: &[crate::Entry] = syscalls! {};
