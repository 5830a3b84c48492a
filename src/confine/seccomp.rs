//! The host syscalls that the Sentry and the gofer may make.
//!
//! Any other fails with `ENOSYS`. That is the one answer from which the C library recovers when it
//! tries something newer, such as `clone3`, whose arguments a filter cannot see.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;

use libc::*;
use ravelin_gofer::{Policy, Rights};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::failure::{Attempt, Result};

/// What any Rust program needs.
const RUNTIME: &[c_long] = &[
    SYS_brk,
    SYS_clock_gettime,
    SYS_close,
    SYS_exit_group,
    SYS_getrandom,
    SYS_madvise,
    SYS_mremap,
    SYS_munmap,
    SYS_restart_syscall,
    SYS_write,
];

/// Threads, and the use of descriptors that the Sentry was handed.
const SENTRY: &[c_long] = &[
    SYS_epoll_create1,
    SYS_epoll_ctl,
    SYS_epoll_wait,
    SYS_exit,
    SYS_fallocate,
    SYS_fdatasync,
    SYS_fstat,
    SYS_fsync,
    SYS_ftruncate,
    SYS_futex,
    SYS_lseek,
    SYS_memfd_create,
    SYS_poll,
    SYS_pread64,
    SYS_preadv2,
    SYS_pwrite64,
    SYS_pwritev2,
    SYS_read,
    SYS_recvmsg,
    SYS_rseq,
    SYS_rt_sigprocmask,
    SYS_sched_yield,
];

const GOFER: &[c_long] = &[
    SYS_fstat,
    SYS_fstatfs,
    SYS_getdents64,
    SYS_inotify_add_watch,
    SYS_inotify_init1,
    SYS_inotify_rm_watch,
    SYS_lseek,
    SYS_memfd_create,
    SYS_newfstatat,
    SYS_open,
    SYS_openat,
    SYS_readlinkat,
    SYS_recvfrom,
    SYS_sendmsg,
];

/// What the gofer needs besides if any grant is writable.
const GOFER_WRITING: &[c_long] = &[
    SYS_fchmodat,
    SYS_fchown,
    SYS_fchownat,
    SYS_fgetxattr,
    SYS_fsync,
    SYS_ftruncate,
    SYS_linkat,
    SYS_mkdirat,
    SYS_mknodat,
    SYS_renameat2,
    SYS_symlinkat,
    SYS_unlinkat,
    SYS_utimensat,
];

/// Allowed calls. One with rules is allowed if any of them matches.
pub struct Allowlist(BTreeMap<c_long, Vec<SeccompRule>>);

/// `platform` are the calls that the platform makes, and `handover` the socket on which it sends.
pub fn sentry(platform: &[c_long], handover: Option<RawFd>) -> Allowlist {
    let namespaces = CLONE_NEWCGROUP | super::namespaces::CHOICES[0];
    let requests = [
        FIONREAD,
        SECCOMP_IOCTL_NOTIF_RECV,
        SECCOMP_IOCTL_NOTIF_SEND,
        SECCOMP_IOCTL_NOTIF_ID_VALID,
        SECCOMP_IOCTL_NOTIF_ADDFD,
    ];
    Allowlist::new(&[SENTRY, platform])
        .with_bits(SYS_clone, 0, CLONE_THREAD | namespaces, CLONE_THREAD)
        .with_values(SYS_fcntl, 1, [F_GETFD, F_GETFL, F_ADD_SEALS, F_GET_SEALS])
        .with_values(SYS_ioctl, 1, requests.map(|request| request as c_int))
        .with_values(SYS_prctl, 0, [PR_SET_NAME])
        .with_values(SYS_sendmsg, 0, handover)
}

pub fn gofer(policy: &Policy) -> Allowlist {
    let writes = policy.grants.iter().any(|grant| grant.rights == Rights::Write);
    Allowlist::new(&[GOFER, if writes { GOFER_WRITING } else { &[] }]).with_values(
        SYS_fcntl,
        1,
        [F_GETFD, F_DUPFD_CLOEXEC],
    )
}

impl Allowlist {
    fn new(lists: &[&[c_long]]) -> Self {
        let calls = RUNTIME.iter().chain(lists.iter().copied().flatten());
        Self(calls.map(|&call| (call, Vec::new())).collect())
            .with_bits(SYS_mmap, 2, PROT_EXEC, 0)
            .with_bits(SYS_mprotect, 2, PROT_EXEC, 0)
    }

    /// Allows `call` only if its argument `index` has one of `values`.
    fn with_values(
        mut self,
        call: c_long,
        index: u8,
        values: impl IntoIterator<Item = c_int>,
    ) -> Self {
        self.0.remove(&call);
        for value in values {
            self.0.entry(call).or_default().push(rule(index, SeccompCmpOp::Eq, value));
        }
        self
    }

    /// Allows `call` only if the bits in `mask` of its argument `index` are `bits`.
    fn with_bits(mut self, call: c_long, index: u8, mask: c_int, bits: c_int) -> Self {
        let compare = SeccompCmpOp::MaskedEq(mask.cast_unsigned().into());
        self.0.insert(call, vec![rule(index, compare, bits)]);
        self
    }

    /// Applies to every thread of this process, for good.
    pub fn install(self) -> Result<()> {
        let installed = self.compile().and_then(|it| seccompiler::apply_filter_all_threads(&it));
        installed.map_err(io::Error::other).to("install a seccomp filter")
    }

    fn compile(self) -> seccompiler::Result<BpfProgram> {
        let (deny, allow) = (SeccompAction::Errno(ENOSYS as u32), SeccompAction::Allow);
        Ok(SeccompFilter::new(self.0, deny, allow, std::env::consts::ARCH.try_into()?)?
            .try_into()?)
    }
}

/// The host ignores the upper half of each argument that is tested here, so the filter must too.
fn rule(index: u8, compare: SeccompCmpOp, value: c_int) -> SeccompRule {
    SeccompCondition::new(index, SeccompCmpArgLen::Dword, compare, value.cast_unsigned().into())
        .and_then(|condition| SeccompRule::new(vec![condition]))
        .expect("a syscall has six arguments")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the filter stops a call. All are given arguments that the host would reject.
    fn stops(list: Allowlist, call: c_long, args: [c_int; 3]) -> bool {
        let program = list.compile().unwrap();
        let (verdict, receiver) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            seccompiler::apply_filter(&program).unwrap();
            let [first, second, third] = args.map(c_long::from);
            // SAFETY: no argument is a valid pointer, descriptor or set of flags.
            assert_eq!(unsafe { syscall(call, first, second, third, 0, 0, 0) }, -1);
            verdict.send(io::Error::last_os_error().raw_os_error() == Some(ENOSYS)).unwrap();
        });
        receiver.recv().unwrap()
    }

    #[test]
    fn the_sentry_can_name_no_path_make_no_socket_and_start_no_program() {
        let by_path = [SYS_open, SYS_openat, SYS_newfstatat, SYS_statx, SYS_utimensat, SYS_execve];
        let others = [SYS_socket, SYS_connect, SYS_sendto, SYS_fchmod, SYS_fchown, SYS_pidfd_open];
        for call in by_path.into_iter().chain(others) {
            assert!(stops(sentry(&[], None), call, [-1; 3]), "{call}");
        }
        assert!(!stops(sentry(&[], None), SYS_fstat, [-1; 3]));
    }

    #[test]
    fn a_platform_does_not_widen_the_calls_whose_arguments_are_checked() {
        const HANDOVER: RawFd = -2;
        for (call, allowed, denied) in [
            (SYS_clone, [CLONE_THREAD, 0, 0], [CLONE_SIGHAND, 0, 0]),
            (SYS_fcntl, [-1, F_GETFL, 0], [-1, F_SETOWN, 0]),
            (SYS_ioctl, [-1, FIONREAD as c_int, 0], [-1, TIOCSTI as c_int, 0]),
            (SYS_mmap, [0, 0, PROT_READ], [0, 0, PROT_EXEC]),
            (SYS_sendmsg, [HANDOVER, 0, 0], [-1, 0, 0]),
        ] {
            assert!(!stops(sentry(&[call], Some(HANDOVER)), call, allowed), "{call}");
            assert!(stops(sentry(&[call], Some(HANDOVER)), call, denied), "{call}");
        }
    }
}
