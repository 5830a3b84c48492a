//! What the build script and the platform must agree on.

/// Where a stub has the image, whose first byte is its entry point.
pub const ADDRESS: u64 = 0x7ff0_0000_1000;
