//! Waiting for children: wait(2).

use std::sync::Arc;

use ravelin_abi::process::WaitFlags;
use ravelin_abi::signal::{ActionFlags, SigAction, SigInfo, Signal};
use ravelin_abi::time::ticks;
use ravelin_abi::{Errno, Pid, Result, Uid, raw};

use super::tree::Node;
use super::{CurrentTask, ExitStatus, Process, Selector, Tree, Usage};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChildEvent {
    Ended(ExitStatus),
    Stopped(Signal),
    Continued,
}

impl ChildEvent {
    /// The status word of `wait4`. No core is ever dumped.
    pub fn wait_status(self) -> i32 {
        match self {
            Self::Ended(ExitStatus::Exited(code)) => i32::from(code) << 8,
            Self::Ended(ExitStatus::Killed(signal)) => signal.number(),
            Self::Stopped(signal) => signal.number() << 8 | 0x7f,
            Self::Continued => 0xffff,
        }
    }

    fn flag(self) -> WaitFlags {
        match self {
            Self::Ended(_) => WaitFlags::EXITED,
            Self::Stopped(_) => WaitFlags::STOPPED,
            Self::Continued => WaitFlags::CONTINUED,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ChildReport {
    pub pid: Pid,
    pub uid: Uid,
    pub event: ChildEvent,
    /// With that of its own children.
    pub usage: Usage,
}

impl ChildReport {
    pub fn info(&self, signal: Signal) -> SigInfo {
        let (code, status) = match self.event {
            ChildEvent::Ended(ExitStatus::Exited(code)) => (raw::CLD_EXITED, code.into()),
            ChildEvent::Ended(ExitStatus::Killed(signal)) => (raw::CLD_KILLED, signal.number()),
            ChildEvent::Stopped(signal) => (raw::CLD_STOPPED, signal.number()),
            ChildEvent::Continued => (raw::CLD_CONTINUED, Signal::SIGCONT.number()),
        };
        let (user, system) = (ticks(self.usage.cpu.user), ticks(self.usage.cpu.system));
        SigInfo::sent(signal, code as i32, self.pid, self.uid)
            .with_child_status(status, user, system)
    }
}

impl Tree {
    pub(super) fn report_on(&self, child: &Process, event: ChildEvent) -> ChildReport {
        let uid =
            self.task(child.pid()).map(|task| task.credentials().uid.real).unwrap_or_default();
        ChildReport { pid: child.pid(), uid, event, usage: child.usage_with_children() }
    }

    /// Tells the parent that `child` has stopped or continued.
    pub(crate) fn announce_job_event(&self, child: &Process, event: ChildEvent) {
        let Some(parent) = self.parent(child) else { return };
        let action = parent.signal_action(Signal::SIGCHLD);
        if action.handler != SigAction::IGNORE && !action.has(ActionFlags::NOCLDSTOP) {
            let _ = self.send(parent, None, self.report_on(child, event).info(Signal::SIGCHLD));
        }
        parent.child_events.notify_all();
    }

    /// Fails with `EAGAIN` if there are such children, but none has anything to report.
    fn find_event(
        &self,
        parent: &Process,
        selector: Selector,
        flags: WaitFlags,
    ) -> Result<(Arc<Process>, ChildEvent)> {
        let is_wanted = |node: &&Node| {
            let is_clone = node.exit_signal != Some(Signal::SIGCHLD);
            let is_of_kind =
                flags.contains(WaitFlags::ALL) || is_clone == flags.contains(WaitFlags::CLONE);
            is_of_kind
                && match selector {
                    Selector::Any => true,
                    Selector::Process(pid) => node.process.pid() == pid,
                    Selector::Group(id) => node.process.group().id() == id,
                }
        };
        let children = self.node(parent).into_iter().flat_map(|node| &node.children);
        let mut error = Errno::ECHILD;
        for Node { process, .. } in
            children.filter_map(|pid| self.processes.get(pid)).filter(is_wanted)
        {
            let ended = process.exit_status().map(ChildEvent::Ended);
            match ended.or_else(|| process.signals.lock().unreported) {
                Some(event) if flags.contains(event.flag()) => return Ok((process.clone(), event)),
                Some(ChildEvent::Ended(_)) => {}
                _ => error = Errno::EAGAIN,
            }
        }
        Err(error)
    }
}

impl CurrentTask {
    /// Gives `None` only under `WNOHANG`. The ids in the report are as the caller sees them.
    pub fn wait_for_child(
        &self,
        selector: Selector,
        flags: WaitFlags,
    ) -> Result<Option<ChildReport>> {
        let parent = self.process();
        let attempt = || match self.collect(selector, flags) {
            Err(Errno::EAGAIN) if flags.contains(WaitFlags::NOHANG) => Ok(None),
            collected => collected.map(|(report, _child)| Some(report)),
        };
        self.block_on(None, |watcher| watcher.watch(&parent.child_events), attempt)
    }

    /// Also gives the child, so that it is dropped with no lock held.
    fn collect(&self, selector: Selector, flags: WaitFlags) -> Result<(ChildReport, Arc<Process>)> {
        let parent = self.process();
        let mut tree = parent.tasks.write();
        let (child, event) = tree.find_event(parent, selector, flags)?;
        let (report, view) = (tree.report_on(&child, event), self.view());
        // Its numbers go when it is reaped.
        let report =
            ChildReport { pid: view.show(report.pid), uid: view.show(report.uid), ..report };
        match event {
            _ if flags.contains(WaitFlags::NOWAIT) => {}
            ChildEvent::Ended(_) => {
                tree.remove_process(child.pid());
                let mut account = parent.account.lock();
                account.children = account.children.and(report.usage);
            }
            _ => child.signals.lock().unreported = None,
        }
        Ok((report, child))
    }
}
