//! `/proc/config.gz`: the options that a Linux with our features would have been built with.

use super::text::Text;
use crate::Kernel;

const PRESENT: &str = "\
    64BIT X86 X86_64 MMU SMP NUMA HIGH_RES_TIMERS POSIX_TIMERS MULTIUSER PROC_SYSCTL SYSCTL \
    IKCONFIG IKCONFIG_PROC BINFMT_ELF BINFMT_SCRIPT \
    NAMESPACES UTS_NS IPC_NS USER_NS PID_NS NET_NS TIME_NS CHECKPOINT_RESTORE KCMP \
    SECCOMP SECCOMP_FILTER PERF_EVENTS IO_URING SECURITY SECURITY_LANDLOCK \
    SYSVIPC SYSVIPC_SYSCTL POSIX_MQUEUE POSIX_MQUEUE_SYSCTL KEYS CROSS_MEMORY_ATTACH \
    FUTEX FUTEX_PI EPOLL SIGNALFD TIMERFD EVENTFD AIO MEMBARRIER ADVISE_SYSCALLS MIGRATION \
    SHMEM MEMFD_CREATE FILE_LOCKING FSNOTIFY DNOTIFY INOTIFY_USER \
    PROC_FS PROC_CHILDREN PROC_PAGE_MONITOR SYSFS TMPFS TMPFS_XATTR FUSE_FS OVERLAY_FS CGROUPS \
    TTY UNIX98_PTYS NET UNIX UNIX_DIAG INET INET_DIAG IPV6";

/// Absent options that programs look for.
const ABSENT: &str = "\
    MODULES KEXEC SWAP BLOCK BPF_SYSCALL USERFAULTFD RSEQ FANOTIFY \
    KSM HUGETLBFS MEMORY_FAILURE BSD_PROCESS_ACCT \
    X86_INTEL_MEMORY_PROTECTION_KEYS IA32_EMULATION X86_X32_ABI AUDIT QUOTA";

/// A gzip file (RFC 1952) with one uncompressed block.
pub fn compressed(_: &Kernel, out: &mut Text) {
    let mut text = Text::default();
    writeln!(text, "#\n# Linux/x86 {} Kernel Configuration\n#", Kernel::RELEASE);
    PRESENT.split(' ').for_each(|name| writeln!(text, "CONFIG_{name}=y"));
    ABSENT.split(' ').for_each(|name| writeln!(text, "# CONFIG_{name} is not set"));
    let text = text.as_bytes();

    const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 3];
    const LAST_BLOCK_STORED: u8 = 1;
    let len = text.len() as u16;
    out.push(&HEADER);
    out.push(&[LAST_BLOCK_STORED]);
    out.push([len, !len].map(u16::to_le_bytes).as_flattened());
    out.push(text);
    out.push([crc32fast::hash(text), len.into()].map(u32::to_le_bytes).as_flattened());
}
