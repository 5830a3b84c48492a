//! Devices.

#[derive(Default)]
pub struct Devices;
