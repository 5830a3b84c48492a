//! Devices.

use ravelin_abi::fs::{DeviceId, OpenFlags};
use ravelin_abi::{Errno, Result};

use crate::CurrentTask;
use crate::vfs::{FileOps, Location};

#[derive(Default)]
pub struct Devices;

/// Opens the character device that the node at `place` stands for. No lock is held.
pub(crate) fn open(
    _task: &CurrentTask,
    _place: &Location,
    _device: DeviceId,
    _flags: OpenFlags,
) -> Result<Box<dyn FileOps>> {
    Err(Errno::ENXIO)
}
