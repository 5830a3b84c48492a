//! Making threads and processes: clone(2).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ravelin_abi::arch::USER_END;
use ravelin_abi::fs::{FdFlags, OpenFlags};
use ravelin_abi::process::{Caps, CloneArgs, CloneFlags, Resource};
use ravelin_abi::signal::Signal;
use ravelin_abi::trace::TraceEvent;
use ravelin_abi::{Errno, Fd, GuestAddr, Result, Tid, Uid};
use ravelin_platform::{Context, CpuTime, FpState};

use super::Place;
use super::thread::Resources;
use super::{Credentials, CurrentTask, PidFd, Process, Task, Tasks, Tree};
use crate::cgroup::{self, Group};
use crate::namespace::{Namespaces, PidNamespace};
use crate::snapshot::Persist;
use crate::user::UserPtr;
use crate::vfs::FsContext;
use crate::wait::{Sleeper, WaitMode};

pub struct CloneRequest {
    pub flags: CloneFlags,
    pub exit_signal: Option<Signal>,
    /// Null to keep the parent's.
    pub stack: GuestAddr,
    pub parent_tid: UserPtr<Tid>,
    pub child_tid: UserPtr<Tid>,
    pub tls: u64,
    /// Where a descriptor for the child goes, under `CLONE_PIDFD`.
    pub pidfd: UserPtr<Fd>,
    /// The numbers that the child is to have, from its own pid namespace outwards.
    pub numbers: Vec<Tid>,
    /// The control group that the child starts in, under `CLONE_INTO_CGROUP`.
    pub cgroup: Option<Arc<Group>>,
}

/// What a child has left to do on its own thread, before its first instruction.
pub(super) struct ChildSetup {
    fp_state: FpState,
    has_own_memory: bool,
    set_tid: Option<UserPtr<Tid>>,
}

/// A parent that waits until its child runs a program or exits.
#[derive(Persist)]
pub(crate) struct Vfork {
    is_over: AtomicBool,
    parent: Arc<Sleeper>,
}

/// What a parent has left to do once its child has started.
#[derive(Clone, Persist)]
pub(crate) struct Cloned {
    /// The caller's number for the child, and its tracer's.
    tid: Tid,
    for_tracer: u64,
    event: Option<TraceEvent>,
    vfork: Option<Arc<Vfork>>,
}

impl Vfork {
    pub fn release(&self) {
        self.is_over.store(true, Ordering::SeqCst);
        self.parent.wake_up();
    }
}

impl CloneRequest {
    /// fork(2), with `flags` added.
    pub fn fork(flags: CloneFlags) -> Self {
        let (stack, none) = (GuestAddr::NULL, UserPtr::new(GuestAddr::NULL));
        Self {
            flags,
            exit_signal: Some(Signal::SIGCHLD),
            stack,
            parent_tid: none,
            child_tid: none,
            tls: 0,
            pidfd: none.cast(),
            numbers: Vec::new(),
            cgroup: None,
        }
    }

    fn check(&self, parent: &CurrentTask) -> Result<()> {
        use CloneFlags as F;
        let has = |flags| self.flags.contains(flags);
        let is_invalid = (has(F::THREAD) && !has(F::SIGHAND))
            || (has(F::SIGHAND) && !has(F::VM))
            || has(F::SIGHAND | F::CLEAR_SIGHAND)
            || (has(F::FS) && self.flags.intersects(F::NEWNS | F::NEWUSER))
            || (has(F::THREAD) && self.flags.intersects(F::NEWUSER | F::NEWPID))
            || has(F::NEWIPC | F::SYSVSEM)
            || (has(F::PARENT) && parent.process().is_init())
            || (has(F::THREAD)
                && parent.namespaces().pid_for_children != *parent.process().pid_namespace());
        let has_one_word = has(F::PARENT_SETTID) && self.pidfd.addr() == self.parent_tid.addr();
        if is_invalid || (has(F::PIDFD) && (has(F::DETACHED) || has_one_word)) {
            return Err(Errno::EINVAL);
        }
        if has(F::SETTLS) && self.tls >= USER_END.0 { Err(Errno::EPERM) } else { Ok(()) }
    }

    /// Choosing a number takes a capability over the pid namespace that the number is for.
    fn check_numbers(&self, who: &Credentials, namespace: &PidNamespace) -> Result<()> {
        if self.numbers.len() > namespace.lineage().count() {
            return Err(Errno::EINVAL);
        }
        let mut owners = namespace.lineage().filter_map(|it| it.header.owner());
        for (number, owner) in self.numbers.iter().zip(&mut owners) {
            if !(1..Tasks::ID_LIMIT).contains(&number.0) {
                return Err(Errno::EINVAL);
            } else if !who.has_in(owner, Caps::CHECKPOINT_RESTORE) {
                who.require_in(owner, Caps::SYS_ADMIN)?;
            }
        }
        Ok(())
    }

    /// With the checks that only `clone3` makes.
    pub fn from_args(task: &CurrentTask, args: CloneArgs) -> Result<Self> {
        let flags = CloneFlags::from_bits(args.flags).ok_or(Errno::EINVAL)?;
        let exit_signal = match args.exit_signal {
            0 => None,
            _ if flags.intersects(CloneFlags::THREAD | CloneFlags::PARENT) => {
                return Err(Errno::EINVAL);
            }
            number => Some(Signal::new(number.try_into().unwrap_or(0))?),
        };
        let stack = args.stack.checked_add(args.stack_size).filter(|&top| top <= USER_END);
        let is_valid = args.stack.is_null() == (args.stack_size == 0)
            && !flags.contains(CloneFlags::DETACHED)
            && args.set_tid.is_null() == (args.set_tid_size == 0)
            && args.set_tid_size <= 32;
        let stack = stack.filter(|_| is_valid).ok_or(Errno::EINVAL)?;
        let cgroup = flags.contains(CloneFlags::INTO_CGROUP).then(|| {
            let fd = Fd(args.cgroup.try_into().or(Err(Errno::EINVAL))?);
            cgroup::target_of_clone(task, fd, flags.contains(CloneFlags::THREAD))
        });
        Ok(Self {
            cgroup: cgroup.transpose()?,
            flags,
            exit_signal,
            stack,
            parent_tid: args.parent_tid.into(),
            child_tid: args.child_tid.into(),
            tls: args.tls,
            pidfd: args.pidfd.into(),
            numbers: task.read_array(args.set_tid.into(), args.set_tid_size as usize)?,
        })
    }
}

impl CurrentTask {
    /// Starts a child, and gives the caller's number for it.
    pub fn clone_task(&self, request: CloneRequest) -> Result<Tid> {
        request.check(self)?;
        let has = |flag| request.flags.contains(flag);
        let broadcasts = self.check_room_for_child()?;
        let fs = if has(CloneFlags::FS) { self.fs() } else { Arc::new(self.fs().fork()) };
        let (who, namespaces) = self.create_namespaces(request.flags, &fs)?;
        let namespaces =
            if has(CloneFlags::VM) { namespaces } else { namespaces.for_new_memory(self.kernel()) };
        request.check_numbers(&self.credentials(), &namespaces.pid_for_children)?;
        let pidfd = has(CloneFlags::PIDFD).then(|| self.files().reserve::<1>(self)).transpose()?;
        if let Some(reserved) = &pidfd {
            self.publish(request.pidfd, &reserved.numbers()[0])?;
        }
        let worker = self.kernel().workers.reserve()?;
        let setup = ChildSetup {
            fp_state: self.context()?.fp_state()?,
            has_own_memory: !has(CloneFlags::VM),
            set_tid: has(CloneFlags::CHILD_SETTID).then_some(request.child_tid),
        };
        let (context, resources) = self.resources_for_child(request.flags, fs, namespaces)?;
        // The host measures whole address spaces, so a borrowed one is charged to its owner.
        let (space, borrows) = (context.space(), has(CloneFlags::THREAD) || has(CloneFlags::VFORK));
        let account = match has(CloneFlags::VM) {
            false => Some((space, CpuTime::default())),
            true => (!borrows).then(|| (space.clone(), space.cpu_time())),
        };

        let task = self.register_child(&request, broadcasts, who, &resources)?;
        let child = CurrentTask::new(self.kernel().clone(), task, Some(context), resources);
        if !has(CloneFlags::THREAD) {
            child.process().move_account(account);
            child.process().watch_cpu_limit(self.kernel());
        }
        request.cgroup.iter().for_each(Group::announce_change);
        child.inherit_from(self, &request);
        let tid = self.view().show(child.tid());
        if has(CloneFlags::PARENT_SETTID) {
            // Linux ignores a bad address too.
            let _ = self.publish(request.parent_tid, &tid);
        }
        let vfork = has(CloneFlags::VFORK)
            .then(|| Arc::new(Vfork { is_over: false.into(), parent: self.sleeper().clone() }));
        child.vfork.set(vfork.clone());
        if let Some(reserved) = pidfd {
            let file = PidFd::open(self, child.task(), has(CloneFlags::THREAD), OpenFlags::empty());
            reserved.install([file], FdFlags::CLOEXEC);
        }
        let for_tracer = self.number_for_tracer(child.tid());
        worker.start(child, setup);
        self.finish_clone(Cloned { tid, for_tracer, event: request.trace_event(), vfork })
    }

    pub(super) fn finish_clone(&self, cloned: Cloned) -> Result<Tid> {
        if let Some(event) = cloned.event {
            self.set_place(Place::Cloned(cloned.clone()));
            self.halt_at_event(event, cloned.for_tracer);
        }
        if let Some(vfork) = &cloned.vfork {
            self.set_place(Place::Cloned(Cloned { event: None, ..cloned.clone() }));
            let is_over = || vfork.is_over.load(Ordering::SeqCst);
            self.restably(|| self.block_until(WaitMode::Killable, is_over))?;
            self.halt_at_event(TraceEvent::VforkDone, cloned.for_tracer);
        }
        Ok(cloned.tid)
    }

    /// Applies `RLIMIT_NPROC`, and gives the count of broadcasts so far.
    fn check_room_for_child(&self) -> Result<u64> {
        let (who, limit) = (self.credentials(), self.process().limit(Resource::Processes).soft);
        let is_exempt =
            who.uid.real == Uid::ROOT || who.has(Caps::SYS_RESOURCE) || who.has(Caps::SYS_ADMIN);
        let tree = self.process().tasks.read();
        let own = || tree.tasks.values().filter(|task| task.credentials().uid.real == who.uid.real);
        let count = tree.tasks.len() as u64;
        if (!is_exempt && count >= limit && own().count() as u64 >= limit)
            || count >= self.kernel().tunables().threads_max.get()
        {
            return Err(Errno::EAGAIN);
        }
        self.kernel().limits().check_new_task(tree.count())?;
        let broadcasts = tree.broadcasts.load(Ordering::SeqCst);
        // A signal that is due may be such a broadcast, and the child would miss it.
        if self.signal_is_due() { Err(Errno::ERESTARTNOINTR) } else { Ok(broadcasts) }
    }

    fn resources_for_child(
        &self,
        flags: CloneFlags,
        fs: Arc<FsContext>,
        namespaces: Arc<Namespaces>,
    ) -> Result<(Box<dyn Context>, Resources)> {
        let Resources { mut memory, mut files, .. } = self.resources.borrow().clone();
        let context;
        if flags.contains(CloneFlags::VM) {
            context = self.context()?.spawn().map_err(|_| Errno::EAGAIN)?;
        } else {
            (context, memory) = self.fork_memory().map_err(|_| Errno::EAGAIN)?;
        }
        if !flags.contains(CloneFlags::FILES) {
            files = Arc::new(files.fork()?);
        }
        Ok((context, Resources { memory, files, fs, namespaces }))
    }

    /// Gives the child its id and its place in the tree. From here on others can see it.
    fn register_child(
        &self,
        request: &CloneRequest,
        broadcasts: u64,
        who: Arc<Credentials>,
        resources: &Resources,
    ) -> Result<Arc<Task>> {
        let mut tree = self.process().tasks.write();
        // The child would miss a signal that was meant for its whole group.
        if tree.broadcasts.load(Ordering::Relaxed) != broadcasts && self.signal_is_due() {
            return Err(Errno::ERESTARTNOINTR);
        }
        // Counting the tree itself frees a task's place as soon as the task is reaped.
        self.kernel().limits().check_new_task(tree.count())?;
        cgroup::check_new_task(self, &tree, request.cgroup.as_ref())?;
        let pids = &resources.namespaces.pid_for_children;
        let tid = tree.new_id(pids, &request.numbers)?;
        let process = match request.flags.contains(CloneFlags::THREAD) {
            true => self.process().clone(),
            false => self.register_process(&mut tree, tid, pids, request),
        };
        let now = self.kernel().clocks().now();
        let task = Arc::new(Task::new((tid, tree.last_serial()), process, who, now));
        task.set_name(&self.task().name());
        task.set_scheduling(self.task().scheduling().for_child());
        task.inherit_seccomp(self.task());
        *task.resources.lock() = Some(resources.clone());
        task.process.add_thread(&task, self.task()).inspect_err(|_| tree.release_id(tid))?;
        if tid != task.process.pid() {
            task.process.has_had_threads.store(true, Ordering::Relaxed);
        }
        tree.tasks.insert(tid, task.clone());
        tree.inherit_trace(self.task(), &task, request);
        Ok(task)
    }

    fn register_process(
        &self,
        tree: &mut Tree,
        pid: Tid,
        pids: &Arc<PidNamespace>,
        request: &CloneRequest,
    ) -> Arc<Process> {
        let has = |flag| request.flags.contains(flag);
        let mut actions = self.process().signals.lock().actions.clone();
        if has(CloneFlags::CLEAR_SIGHAND) && !has(CloneFlags::SIGHAND) {
            actions = actions.without_handlers();
        } else if !has(CloneFlags::SIGHAND) {
            actions = actions.copy();
        }
        let (parent, exit_signal) = match tree.node(self.process()) {
            Some(own) if has(CloneFlags::PARENT) => {
                ((own.parent, own.parent_thread), own.exit_signal)
            }
            _ => ((self.process().pid(), self.tid()), request.exit_signal),
        };
        let process = Arc::new(self.process().fork(pid, pids.clone(), actions));
        if let Some(cgroup) = &request.cgroup {
            let _inherited = process.cgroup.lock().replace(cgroup.clone());
        }
        tree.add_process(&process, parent, exit_signal);
        process
    }

    fn inherit_from(&self, parent: &Self, request: &CloneRequest) {
        let has = |flag| request.flags.contains(flag);
        let mut registers = self.registers_mut();
        *registers = *parent.registers();
        registers.set_result(0);
        if !request.stack.is_null() {
            registers.set_sp(request.stack);
        }
        if has(CloneFlags::SETTLS) {
            registers.set_thread_pointer(request.tls);
        }
        self.inherit_keyrings(parent, has(CloneFlags::THREAD));
        self.inherit_counters(parent, has(CloneFlags::THREAD));
        if has(CloneFlags::SYSVSEM) {
            self.share_undo_list(parent);
        }
        if has(CloneFlags::CHILD_CLEARTID) {
            self.clear_tid.set(request.child_tid.addr());
        }
        // Two threads cannot use one signal stack at once.
        if !has(CloneFlags::VM) || has(CloneFlags::VFORK) {
            self.signals.stack.set(parent.signals.stack.get());
        }
    }

    /// A failure here means that the address space is gone, which the first run finds out.
    pub(super) fn finish_setup(&self, setup: ChildSetup) {
        let _ = self.context().and_then(|mut it| it.set_fp_state(&setup.fp_state));
        if setup.has_own_memory {
            let _ = self.apply_fork_advice();
        } else if self.tid() != self.process().pid() {
            // The host thread may have served other guest threads before.
            let used = self.context().and_then(|mut it| it.recent_cpu_time());
            self.task().account.start_at(used.unwrap_or_default());
        }
        if let Some(word) = setup.set_tid {
            let _ = self.publish(word, &self.view().show(self.tid()));
        }
    }
}
