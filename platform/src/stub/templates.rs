//! The templates, from which every fresh stub is forked.
//!
//! The Sentry cannot start a process, and a stub that has run guest code cannot be trusted. So only
//! a template can replace a template that the host has killed. There are two templates. For each, a
//! thread waits for it to die, and then forks the other one to replace it.
//!
//! A host that is out of memory kills stubs first, and would kill both templates. So a template is
//! shielded from the OOM killer until a guest's stub, which would inherit the setting, is forked
//! from it.

use std::sync::{Arc, Once, Weak};
use std::thread;
use std::time::Duration;

use ravelin_abi::{Errno, Result};

use super::{HostProcess, wait};
use crate::sync::{Mutex, assert_may_sleep, rank};
use crate::{HostPid, ProcfsProxy};

/// The second template is made this long after the first stub, so that a short command waits for
/// neither its start nor its end.
const SPARE_DELAY: Duration = Duration::from_millis(50);

/// How long to wait before trying again, if the host has no room for another process.
const RETRY: Duration = Duration::from_secs(1);

pub trait Template: Sized + Send + 'static {
    /// Forks another template. Fails with `ESRCH` if `self` has died.
    fn copy(&mut self) -> Result<Self>;

    fn process(&self) -> &Arc<HostProcess>;
}

pub struct Templates<T> {
    /// The lock is held while any template is in use.
    all: Mutex<Vec<Entry<T>>, { rank::TEMPLATES }>,
    watched: Once,
    procfs: Arc<dyn ProcfsProxy>,
}

struct Entry<T> {
    template: T,
    is_protected: bool,
}

impl<T: Template> Templates<T> {
    pub fn new(first: T) -> Arc<Self> {
        let procfs = first.process().procfs.clone();
        let first = Entry { template: first, is_protected: false };
        Arc::new(Self { all: Mutex::new(vec![first]), watched: Once::new(), procfs })
    }

    /// Starts another set of templates, and gives its first. Its spare is forked from that one, and
    /// not before a stub has been.
    pub fn copy(&self) -> Result<(Arc<Self>, HostPid)> {
        let first = on_first_alive(&mut self.all.lock(), |entry| entry.template.copy())?;
        let pid = first.process().pid().ok_or(Errno::ESRCH)?;
        Ok((Self::new(first), pid))
    }

    /// Runs `fork` on a live template. `fork` must fail with `ESRCH` if its template has died.
    pub fn fork<S>(self: &Arc<Self>, fork: impl Fn(&mut T) -> Result<S>) -> Result<S> {
        let mut all = self.all.lock();
        let stub = on_first_alive(&mut all, |entry| {
            if std::mem::take(&mut entry.is_protected) {
                entry.template.process().protect_from_oom(false);
            }
            fork(&mut entry.template)
        });
        if all.is_empty() {
            self.procfs.report_no_template();
        }
        let stub = stub?;
        self.watched.call_once(|| {
            let (this, first) = (Arc::downgrade(self), all[0].template.process().clone());
            spawn(move || {
                thread::park_timeout(SPARE_DELAY);
                let other = this.clone();
                spawn(move || Self::keep(&other, None));
                Self::keep(&this, Some(first));
            });
        });
        Ok(stub)
    }

    /// Replaces the template `kept` whenever it dies, until the platform is dropped or no template
    /// is left.
    fn keep(this: &Weak<Self>, mut kept: Option<Arc<HostProcess>>) {
        loop {
            assert_may_sleep();
            let pid = kept.as_ref().and_then(|it| it.pid());
            let event = pid.map(|pid| wait(libc::P_PID, pid, libc::WEXITED | libc::WNOWAIT));
            let Some(templates) = this.upgrade() else { return };
            let mut all = templates.all.lock();
            // The event was a ptrace stop, not a death: another thread was using the template.
            if event.is_some_and(|it| it.is_ok_and(|it| it.code == libc::CLD_TRAPPED)) {
                continue;
            }
            if let Some(ended) = kept.take() {
                tracing::info!("a template stub has ended");
                all.retain(|it| !Arc::ptr_eq(it.template.process(), &ended));
            }
            match on_first_alive(&mut all, |entry| entry.template.copy()) {
                Ok(template) => {
                    kept.insert(template.process().clone()).protect_from_oom(true);
                    all.push(Entry { template, is_protected: true });
                }
                Err(Errno::ESRCH) => return,
                Err(_) => {
                    drop(all);
                    thread::park_timeout(RETRY);
                }
            }
        }
    }
}

fn on_first_alive<T, S>(all: &mut Vec<T>, action: impl Fn(&mut T) -> Result<S>) -> Result<S> {
    while let Some(template) = all.first_mut() {
        match action(template) {
            Err(Errno::ESRCH) => drop(all.remove(0)),
            done => return done,
        }
    }
    Err(Errno::ESRCH)
}

fn spawn(job: impl FnOnce() + Send + 'static) {
    if let Err(error) = thread::Builder::new().name("template".into()).spawn(job) {
        tracing::warn!("cannot start a thread to replace a lost template stub: {error}");
    }
}
