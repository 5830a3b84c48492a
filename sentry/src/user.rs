//! Copying to and from the calling task's memory.
//!
//! Pointers and lengths are the guest's, so any of them may be wild: they get `EFAULT`.
//!
//! A write may be finished by the guest's own thread on its way out of the syscall, which returns
//! `EFAULT` if that fails. What another thread must see before then, or whose failure means
//! something else, goes through [`CurrentTask::publish`].

use std::marker::PhantomData;

use ravelin_abi::memory::Prot;
use ravelin_abi::{Errno, GuestAddr, GuestRange, PAGE_SIZE, Plain, Result, raw};
use ravelin_platform::{GUEST_RANGE, VDSO};
use zerocopy::IntoBytes;

use crate::CurrentTask;

/// A guest's pointer to a `T`.
pub struct UserPtr<T> {
    addr: GuestAddr,
    _target: PhantomData<fn() -> T>,
}

impl<T> UserPtr<T> {
    pub const fn new(addr: GuestAddr) -> Self {
        Self { addr, _target: PhantomData }
    }

    pub const fn addr(self) -> GuestAddr {
        self.addr
    }

    pub const fn is_null(self) -> bool {
        self.addr.is_null()
    }

    /// Element `index` of an array that starts here.
    pub fn at(self, index: usize) -> Self {
        Self::new(self.addr + (index as u64).wrapping_mul(size_of::<T>() as u64))
    }

    pub const fn cast<U>(self) -> UserPtr<U> {
        UserPtr::new(self.addr)
    }
}

impl<T> Clone for UserPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for UserPtr<T> {}

impl<T> From<GuestAddr> for UserPtr<T> {
    fn from(addr: GuestAddr) -> Self {
        Self::new(addr)
    }
}

/// A guest's pointer to a string that ends in NUL.
#[derive(Clone, Copy)]
pub struct UserStr(pub GuestAddr);

impl CurrentTask {
    pub fn read<T: Plain>(&self, from: UserPtr<T>) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read_bytes(from.addr, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Reads through a pointer that may be null.
    pub fn read_optional<T: Plain>(&self, from: UserPtr<T>) -> Result<Option<T>> {
        (!from.is_null()).then(|| self.read(from)).transpose()
    }

    /// Reads `count` values. The caller bounds `count`.
    pub fn read_array<T: Plain + Clone>(&self, from: UserPtr<T>, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::new_zeroed(); count];
        self.read_bytes(from.addr, values.as_mut_bytes())?;
        Ok(values)
    }

    /// Reads a struct that grows with Linux's releases and that the guest says has `size` bytes.
    /// Fields that the guest lacks are zero; fields that we lack must be.
    pub fn read_extensible<T: Plain>(&self, from: UserPtr<T>, size: usize) -> Result<T> {
        if size > PAGE_SIZE as usize {
            return Err(Errno::E2BIG);
        }
        let bytes = self.read_array(from.cast::<u8>(), size)?;
        let (known, unknown) = bytes.split_at(size.min(size_of::<T>()));
        if unknown.iter().any(|&byte| byte != 0) {
            return Err(Errno::E2BIG);
        }
        let mut value = T::new_zeroed();
        value.as_mut_bytes()[..known.len()].copy_from_slice(known);
        Ok(value)
    }

    /// Reads a string, without its NUL. Fails with `ENAMETOOLONG` if `limit` bytes hold no NUL.
    pub fn read_string(&self, from: UserStr, limit: usize) -> Result<Vec<u8>> {
        const FIRST_GUESS: usize = 256;
        let mut string = Vec::new();
        while string.len() < limit {
            let known = string.len();
            let addr = from.0 + known as u64;
            // The string may end just before a page that cannot be read.
            let in_page = (PAGE_SIZE - addr.page_offset()) as usize;
            string.resize(limit.min(known + in_page.min(known + FIRST_GUESS)), 0);
            self.read_bytes(addr, &mut string[known..])?;
            if let Some(end) = string[known..].iter().position(|&byte| byte == 0) {
                string.truncate(known + end);
                return Ok(string);
            }
        }
        Err(Errno::ENAMETOOLONG)
    }

    pub fn read_path(&self, from: UserStr) -> Result<Vec<u8>> {
        self.read_string(from, raw::PATH_MAX as usize)
    }

    pub fn write<T: Plain>(&self, to: UserPtr<T>, value: &T) -> Result<()> {
        self.write_bytes(to.addr, value.as_bytes())
    }

    /// Writes through a pointer that may be null.
    pub fn write_optional<T: Plain>(&self, to: UserPtr<T>, value: &T) -> Result<()> {
        if to.is_null() { Ok(()) } else { self.write(to, value) }
    }

    pub fn write_array<T: Plain>(&self, to: UserPtr<T>, values: &[T]) -> Result<()> {
        self.write_bytes(to.addr, values.as_bytes())
    }

    /// Fills `buffer` from guest memory.
    pub fn read_bytes(&self, from: GuestAddr, buffer: &mut [u8]) -> Result<()> {
        match buffer.len() {
            0 => Ok(()),
            len if GuestRange::at(from, len as u64).end > VDSO.end => Err(Errno::EFAULT),
            _ => self.context()?.read(from, buffer).map_err(as_fault),
        }
    }

    pub fn write_bytes(&self, to: GuestAddr, bytes: &[u8]) -> Result<()> {
        if !self.is_plainly_writable(GuestRange::at(to, bytes.len() as u64)) {
            return self.write_now(to, bytes);
        }
        self.context()?.write_soon(to, bytes).map_err(as_fault)
    }

    /// Writes a value that other threads can see as soon as this returns.
    pub fn publish<T: Plain>(&self, to: UserPtr<T>, value: &T) -> Result<()> {
        self.write_now(to.addr, value.as_bytes())
    }

    pub(crate) fn write_now(&self, to: GuestAddr, bytes: &[u8]) -> Result<()> {
        match bytes.len() {
            0 => Ok(()),
            len if GuestRange::at(to, len as u64).end > GUEST_RANGE.end => Err(Errno::EFAULT),
            _ => self.context()?.write(to, bytes).map_err(as_fault),
        }
    }

    /// How many of the `len` bytes at `addr` the memory map lets the guest read. Costs no copy.
    pub fn readable_len(&self, addr: GuestAddr, len: usize) -> usize {
        self.memory().accessible_len(GuestRange::at(addr, len as u64), Prot::READ_WRITE)
    }

    /// How many of the `len` bytes at `addr` the memory map lets the guest write. A read from a
    /// pipe asks first, so that it takes no more than it can deliver.
    pub fn writable_len(&self, addr: GuestAddr, len: usize) -> usize {
        let range = GuestRange::at(addr, len as u64);
        if self.is_plainly_writable(range) {
            return len;
        }
        self.memory().accessible_len(range, Prot::WRITE)
    }
}

/// Keeps `ESRCH`, which means that the address space is gone: the guest is not at fault.
fn as_fault(errno: Errno) -> Errno {
    if errno == Errno::ESRCH { errno } else { Errno::EFAULT }
}
