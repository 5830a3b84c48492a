//! Changes the attributes of a file that has just been created, without a round trip to the gofer.
//!
//! Programs that unpack or copy files set the times, the owner and the mode of each before they
//! close it. Those requests are deferred, and travel with the one that creates the next file. Until
//! the gofer gets another request, no cache has the file's attributes, not even that of another
//! mount. So only its own descriptor could show the old ones.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ravelin_abi::fs::Mode;
use ravelin_gofer::{Attributes, Stat, Time};

use super::{Node, State};
use crate::CurrentTask;
use crate::fs::host::file::Writer;

/// Within this time, even Linux need not give a file a new change time.
const CLOCK_TICK: Duration = Duration::from_millis(1);

/// After this time, the host may have done something to a file that makes a change fail.
const STAYS_NEW: Duration = Duration::from_millis(100);

/// The state of a file that the guest has created and opened.
pub struct Birth {
    at: Instant,
    /// Whether `State::last` has a mode that the host may not have yet.
    has_deferred: bool,
}

impl Birth {
    pub fn now() -> Self {
        Self { at: Instant::now(), has_deferred: false }
    }
}

impl Node {
    /// Makes a change without waiting for the gofer, if possible. Returns whether it did.
    pub(super) fn change_new_file(&self, task: &CurrentTask, new: Attributes) -> bool {
        // The relay can tell the guest's own events from the host's only during the syscall.
        let may_defer = task.may_defer_requests()
            && Arc::ptr_eq(&self.volume.host, task.host())
            && !self.host().relays.is_used();
        let mut state = self.state.lock();
        let Some((age, writer)) = self.newest_writer(&state) else { return false };
        if age > STAYS_NEW || !self.is_sure_to_succeed(&state, new) {
            return false;
        }
        if age < CLOCK_TICK && new.mode.is_none() && new.atime.or(new.mtime).is_none() {
            return true;
        }
        let defer = |handle| self.gofer().defer_attributes(handle, new, writer.file.clone());
        if !may_defer || !writer.handle.as_ref().is_some_and(defer) {
            return false;
        }
        let old = state.last.stat.mode;
        state.last.stat.mode = new.mode.map_or(old, |mode| old & !Mode::all().bits() | mode);
        state.birth.iter_mut().for_each(|it| it.has_deferred = true);
        state.attributes_changed();
        drop(state);
        task.note_deferred_requests();
        true
    }

    /// The file's last status, if it is so new that [`Self::change_new_file`] could change it.
    pub(super) fn status_if_new(&self) -> Option<Stat> {
        let state = self.state.lock();
        let (age, _writer) = self.newest_writer(&state)?;
        let is_sure = age <= STAYS_NEW && self.is_sure_to_succeed(&state, Attributes::default());
        is_sure.then_some(state.last.stat)
    }

    /// A status with the mode and owners that the file is about to have, if a change is deferred.
    pub(super) fn deferred_permissions(&self, state: &State) -> Option<Stat> {
        state.birth.as_ref().filter(|it| it.has_deferred)?;
        self.newest_writer(state).and(Some(state.last.stat))
    }

    /// Must precede each use of a descriptor to read the file's status.
    pub(super) fn finish_deferred_changes(&self, state: &mut State) {
        if state.birth.take_if(|it| it.has_deferred).is_some() {
            self.gofer().flush();
        }
    }

    /// The file's age and its first descriptor, if its creation was the gofer's last request.
    fn newest_writer(&self, state: &State) -> Option<(Duration, Arc<Writer>)> {
        let (birth, writer) = (state.birth.as_ref()?, state.writer()?);
        self.gofer().is_newest(writer.handle.as_ref()?).then(|| (birth.at.elapsed(), writer))
    }

    /// Whether a change leaves the owners as they are, and neither the host nor the gofer has a
    /// reason to refuse or alter it.
    fn is_sure_to_succeed(&self, state: &State, new: Attributes) -> bool {
        let file = &state.last.stat;
        let (old_mode, new_mode) = (Mode::new(file.mode), Mode::new(new.mode.unwrap_or(file.mode)));
        let is_own_and_local = file.uid == self.volume.host_owner.0
            && state.aliases.last().is_some_and(|alias| alias.0.is_local());
        let keeps_owners =
            new.uid.is_none_or(|uid| uid == file.uid) && new.gid.is_none_or(|gid| gid == file.gid);
        // The gofer drops set-id bits, and may hold a file back that becomes executable.
        let is_plain = !(old_mode | new_mode).intersects(Mode::SET_UID | Mode::SET_GID)
            && !(new_mode - old_mode).intersects(Mode::ANY_EXEC);
        // The present time must be read during the syscall.
        let is_touch = [new.atime, new.mtime].iter().any(|it| matches!(it, Some(Time::Now)));
        is_own_and_local && keeps_owners && is_plain && !is_touch
    }
}
