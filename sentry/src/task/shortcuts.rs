//! When a thread's stub may answer syscalls by itself. [`ravelin_shortcuts`] has the stub's side.
//!
//! The Sentry lends something only at a syscall from a patched site, since only such calls reach a
//! shortcut. What it lends is kept with its subject: a file in `vfs::loan`, paths in
//! `task::directory_loan`, a new file in `task::finishing`, the signal mask in `signal::mask`, and
//! futex waits in `futex::host`.

use std::cell::{Cell, Ref, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ravelin_abi::Fd;
use ravelin_abi::arch::Sysno;
use ravelin_platform::{Shortcuts, Stop};
use ravelin_shortcuts::ids;

use super::directory_loan::LentDirectories;
use super::{CurrentTask, Task};
use crate::vfs::{File, WindowSize};

/// What only the thread itself uses.
#[derive(Default)]
pub(crate) struct LocalShortcuts {
    handle: RefCell<Option<Shortcuts>>,
    /// Whether the thread is in a syscall that came from a patched site.
    is_patched_call: Cell<bool>,
    /// Whether that syscall has lent a file.
    pub has_lent_file: Cell<bool>,
    pub(super) directories: RefCell<Option<LentDirectories>>,
    pub(super) finishes_files: Cell<bool>,
    /// The file that the stub may finish.
    pub(super) finishing: RefCell<Option<(Fd, Arc<File>)>>,
    pub window_size: Cell<WindowSize>,
}

impl Task {
    pub(crate) fn shortcuts(&self) -> Option<Shortcuts> {
        self.shortcuts.lock().clone()
    }
}

impl CurrentTask {
    /// `None` on a platform that has no shortcuts.
    pub(crate) fn shortcuts(&self) -> Option<Ref<'_, Shortcuts>> {
        Ref::filter_map(self.shortcuts.handle.borrow(), Option::as_ref).ok()
    }

    /// The thread's shortcuts, if the syscall that it is in may lend them something.
    pub(crate) fn shortcuts_to_lend(&self) -> Option<Ref<'_, Shortcuts>> {
        self.shortcuts().filter(|_| self.shortcuts.is_patched_call.get() && self.is_unobserved())
    }

    /// Whether the Sentry need not see each syscall of this thread, and its result.
    pub(crate) fn is_unobserved(&self) -> bool {
        let task = self.task();
        !(task.is_traced() || task.is_filtered() || task.dispatches())
            && self.kernel().strace.is_none()
    }

    /// Whether no other thread can write this one's memory, nor read what this one writes.
    pub(super) fn is_alone(&self) -> bool {
        !self.memory_has_other_users() && !self.memory().shares_writable_memory()
    }

    /// Takes back all that the stub could change. The Sentry's state is then whole, and the host
    /// has all of the thread's changes.
    pub(super) fn recall_all(&self) {
        self.finish_lent_file();
        self.files().end_loan();
        self.task().collect_stub_reads();
        self.recall_signal_mask();
        self.shortcuts.directories.take();
        self.finish_deferred_requests();
    }

    /// Must follow each change of the thread's context.
    pub(super) fn adopt_shortcuts(&self) {
        self.task().collect_stub_reads();
        let shortcuts = self.context().ok().and_then(|it| it.shortcuts().cloned());
        let _old = std::mem::replace(&mut *self.task().shortcuts.lock(), shortcuts.clone());
        self.shortcuts.handle.replace(shortcuts);
        self.shortcuts.window_size.take();
        self.shortcuts.finishes_files.take();
        self.shortcuts.directories.take();
    }

    /// Must precede each run of guest code.
    pub(super) fn prepare_shortcuts(&self) {
        let Some(shortcuts) = self.shortcuts() else { return };
        let is_enabled = self.is_unobserved().into();
        // A store would take the cache line from the stub.
        if shortcuts.is_enabled.load(Ordering::Relaxed) != is_enabled {
            shortcuts.is_enabled.store(is_enabled, Ordering::Relaxed);
        }
        // The guest can set that flag too.
        if is_enabled == 0 {
            self.recall_all();
        }
        self.renew_directory_loan();
        shortcuts.wait.forget_last_call();
    }

    /// Catches up with what the stub has done by itself, and has `serve` deal with `stop`.
    pub(super) fn serve_with_shortcuts(&self, stop: Stop, serve: impl FnOnce()) {
        let Some(shortcuts) = self.shortcuts() else { return serve() };
        self.note_lent_signal_mask(&shortcuts);
        self.kernel().statistics().inspect(|all| all.count_in_stub(shortcuts.take_counts()));

        let is_syscall = matches!(stop, Stop::Syscall | Stop::PatchedSyscall);
        let (number, [fd, ..]) =
            (self.registers().syscall_number(), self.registers().syscall_args());
        self.suspend_directory_loan(&shortcuts, is_syscall.then_some(number));
        drop(shortcuts);
        let is_harmless = || is_syscall && self.cannot_outdate_loan(number, Fd(fd as i32));
        self.shortcuts.is_patched_call.set(stop == Stop::PatchedSyscall);
        self.end_loan_unless(is_harmless);
        serve();
        // Another thread may have been lent a file meanwhile, and may soon hear what this one knows.
        let has_lent_file = self.shortcuts.has_lent_file.take();
        self.end_loan_unless(|| has_lent_file || is_harmless());
        if self.call.get() == number.into() && ids::CALLS.contains(&number.into()) {
            self.lend_id(number);
        }
    }

    /// Whether a syscall can neither change a host file, which another mount may show as the lent
    /// file, nor tell the guest that somebody else has. `fd` is its first argument.
    fn cannot_outdate_loan(&self, number: u32, fd: Fd) -> bool {
        match Sysno::new(number as usize) {
            Some(Sysno::write | Sysno::writev) => {
                self.files().get(fd).is_ok_and(|it| it.can_wait())
            }
            Some(Sysno::mmap) => !self.memory().shares_writable_memory(),
            Some(Sysno::brk | Sysno::munmap | Sysno::mprotect | Sysno::fadvise64) => true,
            _ => false,
        }
    }

    /// Ends the loan from this thread's table, unless it `may_go_on` and the file is still open.
    fn end_loan_unless(&self, may_go_on: impl FnOnce() -> bool) {
        let files = &self.resources.borrow().files;
        if files.has_loan() && (files.has_closed_loan() || !may_go_on()) {
            files.end_loan();
        }
    }

    /// In any user namespace but the first, another process can still change what ids are shown as.
    fn lend_id(&self, call: u32) {
        if let Some(shortcuts) = self.shortcuts_to_lend()
            && self.credentials().namespace.is_first()
        {
            shortcuts.ids.remember(call.into(), self.registers().result() as u32);
        }
    }
}
