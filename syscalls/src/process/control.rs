//! The settings of a thread or process that have no call of their own.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ravelin_abi::arch::USER_END;
use ravelin_abi::prctl::*;
use ravelin_abi::process::{Caps, SecureBits};
use ravelin_abi::ptrace::SECCOMP_SET_MODE_FILTER;
use ravelin_abi::signal::Signal;
use zerocopy::IntoBytes;

use super::filter::seccomp;
use crate::prelude::*;

/// The size of a thread's name, with its NUL.
const NAME_LEN: usize = 16;

pub fn prctl(task: &CurrentTask, option: u32, a: u64, b: u64, c: u64, d: u64) -> Result<u64> {
    let (process, thread, to) = (task.process(), task.task(), GuestAddr(a));
    match (option, [a, b, c, d]) {
        (PR_GET_DUMPABLE, _) => return Ok(task.memory().is_dumpable.load(Relaxed).into()),
        (PR_GET_KEEPCAPS, _) => {
            return Ok(task.credentials().secure_bits.contains(SecureBits::KEEP_CAPS).into());
        }
        (PR_GET_SECUREBITS, _) => return Ok(task.credentials().secure_bits.bits().into()),
        (PR_GET_NO_NEW_PRIVS, [0, 0, 0, 0]) => return Ok(thread.no_new_privs.load(Relaxed).into()),
        (PR_GET_TIMERSLACK, _) => return Ok(thread.scheduling().timer_slack.as_nanos() as u64),
        (PR_CAPBSET_READ, _) => {
            return Ok(task.credentials().bounding.contains(capability(a)?).into());
        }
        (PR_GET_SECCOMP, _) => return Ok(thread.seccomp_status().0.into()),
        (PR_SET_SECCOMP, [1, ..]) => task.enter_strict_mode()?,
        (PR_SET_SECCOMP, [2, ..]) => {
            return seccomp(task, SECCOMP_SET_MODE_FILTER, 0, GuestAddr(b));
        }
        (PR_SET_SYSCALL_USER_DISPATCH, _) => task.set_dispatch(a, b, c, GuestAddr(d))?,
        (PR_GET_AUXV, [_, _, 0, 0]) => {
            let auxv = task.memory().image().auxv.clone();
            task.write_bytes(to, &auxv.as_bytes()[..auxv.as_bytes().len().min(b as usize)])?;
            return Ok(auxv.as_bytes().len() as u64);
        }
        // Only one setting of each is supported: statistical timing, and a readable counter.
        (PR_GET_TIMING, _) | (PR_SET_TIMING, [0, ..]) | (PR_SET_TSC, [1, ..]) => {}
        (PR_GET_TSC, _) => task.write(to.into(), &PR_TSC_ENABLE)?,
        (PR_CAP_AMBIENT, [_, _, 0, 0]) => return ambient(task, a, b),

        (PR_GET_PDEATHSIG, _) => {
            task.write(to.into(), &process.parent_death_signal.load(Relaxed))?
        }
        (PR_GET_CHILD_SUBREAPER, _) => {
            task.write(to.into(), &i32::from(process.is_subreaper.load(Relaxed)))?
        }
        (PR_GET_TID_ADDRESS, _) => task.write(to.into(), &task.clear_tid.get())?,
        (PR_GET_NAME, _) => {
            task.write_bytes(to, &[thread.name(), vec![0; NAME_LEN]].concat()[..NAME_LEN])?
        }

        (PR_SET_PDEATHSIG, _) if a <= Signal::COUNT as u64 => {
            process.parent_death_signal.store(a as i32, Relaxed)
        }
        (PR_SET_CHILD_SUBREAPER, _) => process.is_subreaper.store(a != 0, Relaxed),
        (PR_SET_DUMPABLE, [0 | 1, ..]) => task.memory().is_dumpable.store(a == 1, Relaxed),
        (PR_SET_NAME, _) => thread.set_name(&read_name(task, to)?),
        (PR_SET_TIMERSLACK, _) => thread.set_timer_slack(Duration::from_nanos(a)),
        (PR_SET_KEEPCAPS, [0 | 1, ..]) => {
            task.change_credentials(|who| who.set_keep_caps(a == 1))?
        }
        (PR_SET_SECUREBITS, _) => task.change_credentials(|who| who.set_secure_bits(a))?,
        (PR_SET_NO_NEW_PRIVS, [1, 0, 0, 0]) => thread.no_new_privs.store(true, Relaxed),
        (PR_CAPBSET_DROP, _) => task.change_credentials(|who| who.drop_bounding(capability(a)))?,
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

fn read_name(task: &CurrentTask, from: GuestAddr) -> Result<Vec<u8>> {
    match task.read_string(UserStr(from), NAME_LEN - 1) {
        Err(Errno::ENAMETOOLONG) => task.read_array(from.into(), NAME_LEN - 1),
        name => name,
    }
}

fn capability(number: u64) -> Result<Caps> {
    let is_known = number <= raw::CAP_LAST_CAP.into();
    is_known.then(|| Caps::from_bits_retain(1 << number)).ok_or(Errno::EINVAL)
}

fn ambient(task: &CurrentTask, action: u64, number: u64) -> Result<u64> {
    let cap = capability(number)?;
    match u32::try_from(action) {
        Ok(PR_CAP_AMBIENT_IS_SET) => return Ok(task.credentials().ambient.contains(cap).into()),
        Ok(PR_CAP_AMBIENT_RAISE) => task.change_credentials(|who| who.raise_ambient(cap))?,
        Ok(PR_CAP_AMBIENT_LOWER) => task.lower_ambient(cap),
        Ok(PR_CAP_AMBIENT_CLEAR_ALL) if number == 0 => task.lower_ambient(Caps::all()),
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

pub fn arch_prctl(task: &CurrentTask, option: u32, address: GuestAddr) -> Result<u64> {
    const SET_GS: u32 = 0x1001;
    const SET_FS: u32 = 0x1002;
    const GET_FS: u32 = 0x1003;
    const GET_GS: u32 = 0x1004;
    const GET_CPUID: u32 = 0x1011;
    const SET_CPUID: u32 = 0x1012;
    let mut registers = task.registers_mut();
    match option {
        SET_FS | SET_GS if address >= USER_END => return Err(Errno::EPERM),
        SET_FS => registers.fs_base = address.0,
        SET_GS => registers.gs_base = address.0,
        GET_FS => task.write(address.into(), &registers.fs_base)?,
        GET_GS => task.write(address.into(), &registers.gs_base)?,
        // As on a processor that cannot make `cpuid` fault.
        GET_CPUID => return Ok(1),
        SET_CPUID => return Err(Errno::ENODEV),
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

/// A value of all ones reads the personality without setting it.
pub fn personality(task: &CurrentTask, new: u32) -> Result<u32> {
    let word = &task.process().personality;
    Ok(if new == u32::MAX { word.load(Relaxed) } else { word.swap(new, Relaxed) })
}
