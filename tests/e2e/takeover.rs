//! A Sentry that has been taken over. The test stands in for the attacker: it traces the real Sentry,
//! behind its real fences, and has it make host calls. It aims only at what it has set up itself.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;
use std::process::{Child, Command};

use libc::*;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use ravelin_gofer::{Access, Client, Creation};
use rustix::net::SocketType;
use rustix::net::sockopt::{socket_peercred, socket_type};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use zerocopy::IntoBytes;

use crate::harness::{Run, Site, Start};
use crate::host::{Process, named, restricted};

const IDLE: [&str; 3] = ["bash", "-c", "echo ready; read _; exit 0"];

/// The first thread of a Sentry, stopped in a host call.
struct Intruder {
    launcher: Child,
    sentry: Pid,
    memory: File,
    registers: user_regs_struct,
    /// Where [`Self::put`] goes on, far below the stack pointer.
    free: u64,
}

impl Intruder {
    /// `command` prints `ready`, and then waits.
    fn enter(mut command: Command) -> Self {
        let launcher = command.start_until("ready");
        let processes = Process::tree(launcher.id() as i32);
        let folder = &named(&processes, "ravelin-sentry").next().unwrap().folder;
        let sentry = Pid::from_raw(folder.file_name().unwrap().to_str().unwrap().parse().unwrap());
        let memory = File::options().read(true).write(true).open(folder.join("mem")).unwrap();
        ptrace::seize(sentry, ptrace::Options::empty()).unwrap();
        let registers = loop {
            ptrace::interrupt(sentry).unwrap();
            waitpid(sentry, Some(WaitPidFlag::__WALL)).unwrap();
            match ptrace::getregs(sentry).unwrap() {
                registers if registers.orig_rax as i64 >= 0 => break registers,
                _ => ptrace::cont(sentry, None).unwrap(),
            }
        };
        Self { launcher, sentry, memory, registers, free: registers.rsp - 0x4000 }
    }

    /// Gives the address of a copy of `bytes`, with a zero after it.
    fn put(&mut self, bytes: &[u8]) -> u64 {
        let at = self.free;
        self.memory.write_all_at(&[bytes, &[0]].concat(), at).unwrap();
        self.free += (bytes.len() as u64 + 1).next_multiple_of(16);
        at
    }

    fn call(&self, number: c_long, args: &[u64]) -> Result<u64, Errno> {
        let [rdi, rsi, rdx, r10, r8, r9] =
            std::array::from_fn(|it| args.get(it).copied().unwrap_or(0));
        let (rip, rax, orig_rax) = (self.registers.rip - 2, number as u64, u64::MAX);
        let registers =
            user_regs_struct { rip, rax, orig_rax, rdi, rsi, rdx, r10, r8, r9, ..self.registers };
        ptrace::setregs(self.sentry, registers).unwrap();
        // A signal may come first.
        while ptrace::getregs(self.sentry).unwrap().rip == rip {
            ptrace::step(self.sentry, None).unwrap();
            waitpid(self.sentry, Some(WaitPidFlag::__WALL)).unwrap();
        }
        match ptrace::getregs(self.sentry).unwrap().rax as i64 {
            error @ -4095..0 => Err(Errno::from_raw(-error as i32)),
            result => Ok(result as u64),
        }
    }

    fn descriptors(&self) -> Vec<(RawFd, String)> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.sentry)).unwrap().flatten();
        let described = entries.filter_map(|it| {
            let target = fs::read_link(it.path()).ok()?.display().to_string();
            Some((it.file_name().to_str()?.parse().ok()?, target))
        });
        described.collect()
    }

    fn sockets(&self) -> impl Iterator<Item = RawFd> {
        self.descriptors().into_iter().filter(|(_, it)| it.starts_with("socket:")).map(|(fd, _)| fd)
    }

    /// Its number, and a copy. It is the first socket for packets that the launcher makes.
    fn gofer_socket(&self) -> (RawFd, OwnedFd) {
        let sentry = rustix::process::Pid::from_raw(self.sentry.as_raw()).unwrap();
        let sentry = pidfd_open(sentry, PidfdFlags::empty()).unwrap();
        let copies = self
            .sockets()
            .map(|fd| (fd, pidfd_getfd(&sentry, fd, PidfdGetfdFlags::empty()).unwrap()));
        let maker = |socket: &OwnedFd| socket_peercred(socket).unwrap().pid.as_raw_pid() as u32;
        let packets = copies.filter(|(_, it)| socket_type(it) == Ok(SocketType::SEQPACKET));
        packets.filter(|(_, it)| maker(it) == self.launcher.id()).min_by_key(|&(fd, _)| fd).unwrap()
    }
}

impl Drop for Intruder {
    fn drop(&mut self) {
        let _ = ptrace::setregs(self.sentry, self.registers);
        let _ = ptrace::detach(self.sentry, None);
        let _ = self.launcher.kill();
        let _ = self.launcher.wait();
    }
}

fn socket_address(address: SocketAddr) -> Vec<u8> {
    let port = address.port().to_be_bytes();
    [(AF_INET as u16).as_bytes(), &port, &[127, 0, 0, 1], &[0; 8]].concat()
}

/// Tries every way to a process of the same user, and gives what a signal met with.
fn reach_for_a_process(site: &Site, command: Command) -> Result<u64, Errno> {
    let mut bystander =
        site.native(&["sh", "-c", "echo ready; read _; exit 0"]).start_until("ready");
    let pid = u64::from(bystander.id());
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let mapped = u64::from_str_radix(maps.split('-').next().unwrap(), 16).unwrap();

    let mut intruder = Intruder::enter(command);
    let buffer = intruder.put(&[0xff; 8]);
    let [local, remote] = [buffer, mapped].map(|start| intruder.put([start, 8].as_bytes()));
    let attempts: [(c_long, &[u64]); 6] = [
        (SYS_process_vm_readv, &[pid, local, 1, remote, 1]),
        (SYS_ptrace, &[PTRACE_SEIZE as u64, pid]),
        (SYS_pidfd_open, &[pid]),
        (SYS_prlimit64, &[pid, RLIMIT_NOFILE as u64]),
        (SYS_sched_setaffinity, &[pid, 8, buffer]),
        (SYS_tgkill, &[pid, pid, SIGKILL as u64]),
    ];
    for (number, args) in attempts {
        assert!(intruder.call(number, args).is_err(), "call {number}");
    }
    let signalled = intruder.call(SYS_kill, &[pid, SIGKILL as u64]);
    bystander.succeeds();
    signalled
}

sandbox_tests! {
    fn a_sentry_can_name_no_file_and_change_none_that_it_holds(site: &Site) {
        let (secret, shown) = (site.write("../secret", "secret"), site.write("shown", "shown"));
        let script = "exec 3<shown; read -n 1 <&3; echo ready; read _; exit 0";
        let mut intruder = Intruder::enter(site.sandbox(&[], &["bash", "-c", script]));
        let (path, buffer) = (intruder.put(secret.as_os_str().as_bytes()), intruder.put(&[0; 256]));
        assert!(intruder.call(SYS_getrandom, &[buffer, 1]).is_ok(), "the test makes no calls");
        for number in [SYS_open, SYS_stat, SYS_access, SYS_truncate, SYS_chmod, SYS_unlink, SYS_execve] {
            assert_eq!(intruder.call(number, &[path]), Err(Errno::ENOSYS), "call {number}");
        }
        for number in [SYS_openat, SYS_openat2, SYS_statx, SYS_utimensat, SYS_open_tree, SYS_execveat] {
            assert_eq!(intruder.call(number, &[AT_FDCWD as u64, path]), Err(Errno::ENOSYS), "call {number}");
        }
        assert_eq!(intruder.call(SYS_io_uring_setup, &[1, buffer]), Err(Errno::ENOSYS));

        let held = intruder.descriptors().into_iter().find(|(_, it)| Path::new(it) == shown).unwrap().0 as u64;
        let shared = [0, 4096, PROT_WRITE as u64, MAP_SHARED as u64, held];
        assert_eq!(intruder.call(SYS_mmap, &shared), Err(Errno::EACCES));
        assert_eq!(intruder.call(SYS_write, &[held, buffer, 1]), Err(Errno::EBADF));
        for number in [SYS_ftruncate, SYS_fchmod, SYS_fchown] {
            assert!(intruder.call(number, &[held]).is_err(), "call {number}");
        }
        assert_eq!([secret, shown].map(|it| fs::read_to_string(it).unwrap()), ["secret", "shown"]);
    }

    fn a_sentry_cannot_aim_a_socket(site: &Site) {
        let [allowed, forbidden] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let rule = allowed.local_addr().unwrap().to_string();
        let script = format!("exec 3>/dev/udp/{}; echo >&3; echo ready; read _", rule.replace(':', "/"));
        let mut intruder = Intruder::enter(site.sandbox(&["--allow-net", &rule], &["bash", "-c", &script]));
        // So the Sentry holds a host socket.
        allowed.recv(&mut [0]).unwrap();

        assert_eq!(intruder.call(SYS_socket, &[AF_INET as u64, SOCK_STREAM as u64]), Err(Errno::ENOSYS));
        for target in [forbidden.local_addr(), listener.local_addr()] {
            let address = intruder.put(&socket_address(target.unwrap()));
            let data = intruder.put([address, 1].as_bytes());
            let message = intruder.put([address, 16, data, 1, 0, 0, 0, 0].as_bytes());
            for fd in intruder.sockets().map(|fd| fd as u64) {
                for number in [SYS_connect, SYS_bind] {
                    assert_eq!(intruder.call(number, &[fd, address, 16]), Err(Errno::ENOSYS));
                }
                assert_eq!(intruder.call(SYS_sendto, &[fd, address, 1, 0, address, 16]), Err(Errno::ENOSYS));
                assert_eq!(intruder.call(SYS_sendmmsg, &[fd, message, 1]), Err(Errno::ENOSYS));
                // On `ptrace`, one Unix socket allows this.
                let _ = intruder.call(SYS_sendmsg, &[fd, message, MSG_DONTWAIT as u64]);
            }
        }
        forbidden.set_nonblocking(true).and(listener.set_nonblocking(true)).unwrap();
        assert_eq!(forbidden.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }

    fn a_sentry_in_namespaces_sees_no_other_process(site: &Site) {
        let command = restricted(site, "landlock", &[&["do"], &IDLE[..]].concat());
        assert_eq!(reach_for_a_process(site, command), Err(Errno::ESRCH));
    }

    fn a_sentry_in_landlock_reaches_no_other_process(site: &Site) {
        let command = restricted(site, "namespaces", &[&["do"], &IDLE[..]].concat());
        assert!(reach_for_a_process(site, command).is_err());
    }

    fn a_sentry_gets_no_more_from_the_gofer_than_was_granted(site: &Site) {
        let secret = site.write("../secret", "secret");
        let (shown, hidden) = (site.write("shown", "shown"), site.write("hidden", "hidden"));
        symlink(&secret, site.work.join("link")).unwrap();
        let mut intruder = Intruder::enter(site.sandbox(&["--hide", hidden.to_str().unwrap()], &IDLE));
        let (socket, copy) = intruder.gofer_socket();
        let gofer = Client::new(copy, (0, 0));

        let grants = (0..64).filter_map(|grant| gofer.attach(grant).ok()?.handle);
        let work = grants.into_iter().find(|it| gofer.stat(it, b"shown").is_ok()).unwrap();
        assert!(gofer.open(&work, b"shown", Access::Read, false).is_ok());
        for name in [&b"../secret"[..], secret.as_os_str().as_bytes(), b"link", b"hidden", b"..", b"."] {
            assert!(gofer.open(&work, name, Access::Read, false).is_err(), "{}", name.escape_ascii());
        }
        assert!(gofer.lookup(&work, b"..").is_err());
        assert!(gofer.open(&work, b"shown", Access::Write, true).is_err());
        assert!(gofer.create(&work, b"new", Access::Write, Creation { mode: 0o644, owner: None }).is_err());
        assert!(gofer.unlink(&work, b"shown").is_err());

        let nonsense = intruder.put(&[0xff; 300]);
        assert_eq!(intruder.call(SYS_write, &[socket as u64, nonsense, 300]), Ok(300));
        drop(intruder);
        assert_eq!(fs::read_to_string(shown).unwrap(), "shown");
        assert_eq!(site.work.read_dir().unwrap().count(), 3);
    }
}
