//! The stub supervisor. It tracks every stub and thread by its host id, consents to their host
//! syscalls, and reaps them.
//!
//! A syscall runs only if its thread holds a [`Permit`] for exactly those arguments. All arguments
//! are in registers, so they cannot change after the check. Consent does not prove that a syscall
//! ran, and nothing relies on that.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use ravelin_abi::{Errno, Result};
use rustix::rand::{GetRandomFlags, getrandom};

use super::listener::{Listener, Notification};
use super::mailbox::{Mailbox, Recycled, Slot};
use super::protocol;
use crate::stub::{HostCall, HostProcess, fd, wait};
use crate::sync::{Mutex, assert_may_sleep, rank};
use crate::{HostFile, HostPid, ProcfsProxy};

/// Permission for a stub to make one host syscall, with these exact arguments. A signal can restart
/// a syscall, so a permit stays valid until a later permit is used or the list of orders ends. Only
/// `clone` would gain a stub anything by being repeated, so its permit works once.
pub struct Permit {
    pub call: HostCall,
    file: Option<Arc<HostFile>>,
    spent: bool,
}

impl Permit {
    /// `file` is installed as the stub's descriptor [`fd::FILE`] before the syscall runs.
    pub fn new(call: HostCall, file: Option<Arc<HostFile>>) -> Self {
        Self { call, file, spent: false }
    }
}

pub struct Stub {
    pub process: Arc<HostProcess>,
    mailbox: Arc<Mailbox>,
    /// The id of the file at [`fd::FILE`].
    file: AtomicU64,
}

/// A thread of a stub.
pub struct Thread {
    pub stub: Arc<Stub>,
    pub slot: Slot,
    /// The host's id for the thread. Set when the thread checks in.
    pub id: OnceLock<HostPid>,
    pub permits: Mutex<Vec<Permit>, { rank::PERMITS }>,
    /// When the thread's CPU clock was last read, and its value then.
    pub clock: Mutex<(Instant, Duration)>,
    calls: AtomicU64,
    /// Set when a `clone` is refused because its permit is spent.
    pub has_repeated_clone: AtomicBool,
}

impl Thread {
    /// The first thread of a new stub.
    pub fn first(process: Arc<HostProcess>, recycled: &Recycled) -> Result<Arc<Self>> {
        Self::new(&Arc::new(Stub {
            process,
            mailbox: Mailbox::new(recycled)?,
            file: u64::MAX.into(),
        }))
    }

    pub fn new(stub: &Arc<Stub>) -> Result<Arc<Self>> {
        Ok(Self::in_slot(stub, stub.mailbox.take_slot()?))
    }

    /// Creates a thread that reuses the slot of `self`, which has exited.
    pub fn successor(&self) -> Arc<Self> {
        const _: () = assert!(protocol::turn::STUB == 0);
        self.slot.write(0, &[0; size_of::<protocol::Header>()]);
        Self::in_slot(&self.stub, self.slot.clone())
    }

    fn in_slot(stub: &Arc<Stub>, slot: Slot) -> Arc<Self> {
        Arc::new(Self {
            stub: stub.clone(),
            slot,
            id: OnceLock::new(),
            permits: Mutex::default(),
            clock: Mutex::new((Instant::now(), Duration::ZERO)),
            calls: 0.into(),
            has_repeated_clone: false.into(),
        })
    }

    /// How many syscalls the thread has asked consent for, according to the host kernel.
    pub fn calls(&self) -> u64 {
        self.calls.load(Ordering::SeqCst)
    }

    /// Finds the permit for `call`, and returns the permit's file. Kills the stub if there is no
    /// permit.
    fn use_permit(&self, call: HostCall) -> Result<Option<Arc<HostFile>>> {
        self.calls.fetch_add(1, Ordering::SeqCst);
        let mut permits = self.permits.lock();
        let Some(index) = permits.iter().position(|permit| permit.call == call) else {
            self.stub
                .process
                .kill_with_reason(format!("its stub tried host call {} unasked", call.number));
            return Err(Errno::EPERM);
        };
        permits.drain(..index);
        let permit = &mut permits[0];
        if std::mem::replace(&mut permit.spent, call.number == libc::SYS_clone) {
            self.has_repeated_clone.store(true, Ordering::SeqCst);
            return Err(Errno::EAGAIN);
        }
        Ok(permit.file.clone())
    }
}

pub struct Supervisor {
    listener: Listener,
    /// The process group of all stubs.
    group: HostPid,
    procfs: Arc<dyn ProcfsProxy>,
    registry: Mutex<Registry, { rank::REGISTRY }>,
    /// Set once no stub is left.
    finished: AtomicBool,
}

#[derive(Default)]
struct Registry {
    threads: HashMap<HostPid, Arc<Thread>>,
    /// Each stub, with the ids of its threads.
    stubs: HashMap<HostPid, (Arc<Stub>, Vec<HostPid>)>,
    /// Threads whose `clone` has been ordered and that have not yet checked in, by token.
    expected: HashMap<u64, Arc<Thread>>,
}

impl Supervisor {
    pub fn new(
        listener: Listener,
        template: &Arc<Thread>,
        pid: HostPid,
        group: HostPid,
    ) -> Arc<Self> {
        let mut registry = Registry::default();
        registry.add(template, pid, pid);
        let procfs = template.stub.process.procfs.clone();
        let registry = Mutex::new(registry);
        Arc::new(Self { listener, group, procfs, registry, finished: false.into() })
    }

    /// Starts the consent thread and the reaper thread. Both end after the last stub does.
    pub fn start(self: &Arc<Self>) -> Result<()> {
        for (name, job) in [("consent", Self::consent as fn(&Self)), ("reaper", Self::reap)] {
            let supervisor = self.clone();
            thread::Builder::new().name(name.into()).spawn(move || job(&supervisor))?;
        }
        Ok(())
    }

    /// Runs `create` with a random token. While it runs, one new host thread can use the token to
    /// check in as `thread`.
    pub fn expect<T>(
        &self,
        thread: &Arc<Thread>,
        create: impl FnOnce(u64) -> Result<T>,
    ) -> Result<T> {
        let mut token = [0; 8];
        getrandom(&mut token, GetRandomFlags::empty()).map_err(|_| Errno::EAGAIN)?;
        let token = u64::from_ne_bytes(token);
        thread.permits.lock().insert(0, Permit::new(protocol::check_in(token), None));
        self.registry.lock().expected.insert(token, thread.clone());
        let created = create(token);
        self.registry.lock().expected.remove(&token);
        thread.permits.lock().clear();
        created
    }

    /// The tokens of the threads that are expected.
    pub fn expected(&self) -> Vec<u64> {
        self.registry.lock().expected.keys().copied().collect()
    }

    pub fn stubs(&self) -> Vec<HostPid> {
        self.registry.lock().stubs.keys().copied().collect()
    }

    pub fn knows(&self, process: HostPid) -> bool {
        self.registry.lock().stubs.contains_key(&process)
    }

    /// Whether `id` has checked in as a thread of `stub`, and has not been forgotten.
    pub fn has_thread(&self, stub: &Arc<Stub>, id: HostPid) -> bool {
        self.registry.lock().threads.get(&id).is_some_and(|thread| Arc::ptr_eq(&thread.stub, stub))
    }

    /// Unregisters `thread`, so that it gets no more consent. It must not be its stub's first
    /// thread.
    pub fn forget(&self, thread: &Thread) {
        let mut registry = self.registry.lock();
        if let (Some(id), Some(pid)) = (thread.id.get(), thread.stub.process.pid()) {
            registry.threads.remove(id);
            registry.stubs.entry(pid).and_modify(|(_, ids)| ids.retain(|other| other != id));
        }
    }

    fn consent(&self) {
        while !self.finished.load(Ordering::Relaxed) {
            if let Ok(notification) = self.listener.receive() {
                let verdict = self.check_call(&notification);
                self.listener.answer(notification, verdict);
            }
        }
    }

    fn check_call(&self, notification: &Notification) -> Result<()> {
        let Some(thread) = self.identify(notification) else {
            self.kill_unregistered(notification.thread);
            return Err(Errno::EPERM);
        };
        if let Some(file) = thread.use_permit(notification.call)?
            && thread.stub.file.load(Ordering::Relaxed) != file.id()
        {
            thread.stub.file.store(u64::MAX, Ordering::Relaxed);
            self.listener.install_file(notification, &file, fd::FILE)?;
            thread.stub.file.store(file.id(), Ordering::Relaxed);
        }
        Ok(())
    }

    /// Finds the thread that made a syscall. For a check-in, first confirms with the host that the
    /// caller is a thread of the expected stub, or a new child of the Sentry.
    fn identify(&self, notification: &Notification) -> Option<Arc<Thread>> {
        let (id, token) = (notification.thread, notification.call.args[5]);
        let mut registry = self.registry.lock();
        if notification.call != protocol::check_in(token) || !registry.expected.contains_key(&token)
        {
            return registry.threads.get(&id).cloned();
        }
        let thread = registry.expected.remove(&token)?;
        let process = &thread.stub.process;
        let pid = match process.pid() {
            _ if registry.stubs.contains_key(&id) => return None,
            Some(pid) if process.signal_thread(id, 0) => pid,
            None if thread.slot.mailbox().has_one_slot() && is_own_child(id) => id,
            _ => return None,
        };
        registry.add(&thread, id, pid);
        Some(thread)
    }

    /// Kills a forked stub that has not checked in. The registry's lock keeps the reaper from
    /// freeing the id meanwhile, so the signal cannot reach another process.
    pub fn kill_unregistered(&self, id: HostPid) {
        let registry = self.registry.lock();
        if !registry.stubs.contains_key(&id) && is_own_child(id) {
            HostProcess::new(Some(id), self.procfs.clone()).kill();
        }
    }

    fn reap(&self) {
        assert_may_sleep();
        while let Ok(event) = wait(libc::P_PGID, self.group, libc::WEXITED | libc::WNOWAIT) {
            // Reap with the registry locked, so that no check-in finds the id both free and
            // registered. The process has already exited, so this wait does not sleep.
            let mut registry = self.registry.lock();
            let dead = registry.remove(event.pid);
            let _ = wait(libc::P_PID, event.pid, libc::WEXITED);
            drop(registry);
            if let Some(stub) = dead {
                stub.mailbox.remove_user();
                stub.mailbox.close();
            }
        }
        self.finished.store(true, Ordering::Relaxed);
    }
}

fn is_own_child(id: HostPid) -> bool {
    wait(libc::P_PID, id, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT).is_ok()
}

impl Registry {
    fn add(&mut self, thread: &Arc<Thread>, id: HostPid, pid: HostPid) {
        let _ = thread.id.set(id);
        if id == pid {
            thread.stub.process.set_pid(Some(pid));
        }
        self.stubs.entry(pid).or_insert_with(|| (thread.stub.clone(), Vec::new())).1.push(id);
        self.threads.insert(id, thread.clone());
    }

    fn remove(&mut self, pid: HostPid) -> Option<Arc<Stub>> {
        let (stub, threads) = self.stubs.remove(&pid)?;
        stub.process.set_pid(None);
        for id in threads {
            // The host frees the id of any thread but the first as soon as it exits, so the id may
            // now belong to another stub's thread.
            if self.threads.get(&id).is_some_and(|thread| Arc::ptr_eq(&thread.stub, &stub)) {
                self.threads.remove(&id);
            }
        }
        Some(stub)
    }
}
