//! Pid namespaces: pid_namespaces(7).
//!
//! The kernel knows a thread by its id in the first namespace. Each of the others is only a table
//! of the numbers that it gives to those ids, which changes with the task tree locked for writing.

use std::collections::BTreeMap;
use std::iter;
use std::sync::Arc;

use ravelin_abi::{Errno, Result, Tid};

use super::{Header, Kind, UserNamespace};
use crate::snapshot::Persist;
use crate::sync::{Mutex, rank};
use crate::task::{Process, Tasks};
use crate::wait::WaitQueue;

#[derive(Persist)]
pub struct PidNamespace {
    pub header: Header,
    parent: Option<Arc<Self>>,
    numbers: Mutex<Numbers, { rank::PID_NUMBERS }>,
    /// Notified when one of the namespace's threads is reaped, once the namespace is closed.
    pub(crate) departures: WaitQueue,
}

#[derive(Default, Persist)]
struct Numbers {
    by_id: BTreeMap<Tid, Tid>,
    ids: BTreeMap<Tid, Tid>,
    last: Tid,
    /// Process 1 of the namespace has ended, so no new process may join.
    is_closed: bool,
}

/// What a process is called in each namespace but the first, for use after it has gone.
#[derive(Clone, Default, Persist)]
pub struct PidNumbers(Vec<(u64, Tid)>);

impl PidNumbers {
    pub fn of(process: &Process) -> Self {
        let nested = process.pid_namespace().lineage().filter(|it| !it.is_first());
        Self(
            nested
                .filter_map(|it| Some((it.header.number(), it.number_of(process.pid())?)))
                .collect(),
        )
    }

    pub fn number_in(&self, namespace: &PidNamespace) -> Option<Tid> {
        self.0.iter().find(|it| it.0 == namespace.header.number()).map(|it| it.1)
    }
}

impl PidNamespace {
    const MOST_ANCESTORS: usize = 32;

    fn new(header: Header, parent: Option<Arc<Self>>) -> Arc<Self> {
        let (numbers, departures) = Default::default();
        Arc::new(Self { header, parent, numbers, departures })
    }

    pub(super) fn first(header: Header) -> Arc<Self> {
        Self::new(header, None)
    }

    /// The namespace of a command that is to be process 1. Its number tells programs that they are
    /// in a container.
    pub(crate) fn for_command(self: &Arc<Self>, owner: &Arc<UserNamespace>) -> Arc<Self> {
        let header = Header { number: Header::FIRST_NUMBER, ..Header::first(Kind::Pid, owner) };
        Self::new(header, Some(self.clone()))
    }

    pub(crate) fn child(self: &Arc<Self>, header: Header) -> Result<Arc<Self>> {
        match self.lineage().count() > Self::MOST_ANCESTORS {
            true => Err(Errno::ENOSPC),
            false => Ok(Self::new(header, Some(self.clone()))),
        }
    }

    pub fn parent(&self) -> Option<&Arc<Self>> {
        self.parent.as_ref()
    }

    pub fn is_first(&self) -> bool {
        self.parent.is_none()
    }

    /// This namespace, its parent, and so on.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |it| it.parent.as_deref())
    }

    /// Whether this is `other` or lies below it.
    pub fn is_within(&self, other: &Self) -> bool {
        self.lineage().any(|it| it == other)
    }

    pub fn number_of(&self, id: Tid) -> Option<Tid> {
        let is_same = self.is_first() || id.0 <= 0;
        if is_same { Some(id) } else { self.numbers.lock().by_id.get(&id).copied() }
    }

    pub fn id_of(&self, number: Tid) -> Option<Tid> {
        let is_same = self.is_first() || number.0 <= 0;
        if is_same { Some(number) } else { self.numbers.lock().ids.get(&number).copied() }
    }

    /// The process that adopts the namespace's orphans.
    pub fn init(&self) -> Option<Tid> {
        self.id_of(Tasks::INIT)
    }

    /// Gives `id` a number here and in each ancestor but the first. `wanted` is innermost first.
    pub(crate) fn admit(&self, id: Tid, wanted: &[Tid]) -> Result<()> {
        let Some(parent) = &self.parent else { return Ok(()) };
        let number = self.numbers.lock().choose(wanted.first().copied())?;
        parent.admit(id, wanted.get(1..).unwrap_or_default())?;
        let mut numbers = self.numbers.lock();
        numbers.by_id.insert(id, number);
        numbers.ids.insert(number, id);
        if wanted.is_empty() {
            numbers.last = number;
        }
        Ok(())
    }

    /// Takes back the numbers of `id`.
    pub(crate) fn release(&self, id: Tid) {
        for namespace in self.lineage() {
            let mut numbers = namespace.numbers.lock();
            if let Some(number) = numbers.by_id.remove(&id) {
                numbers.ids.remove(&number);
                numbers.is_closed |= number == Tasks::INIT;
            }
        }
    }

    /// Admits no more, and gives the ids that have numbers here.
    pub(crate) fn close(&self) -> Vec<Tid> {
        let mut numbers = self.numbers.lock();
        numbers.is_closed = true;
        numbers.by_id.keys().copied().collect()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.numbers.lock().is_closed
    }
}

impl Numbers {
    fn choose(&self, wanted: Option<Tid>) -> Result<Tid> {
        match wanted {
            _ if self.is_closed => Err(Errno::ENOMEM),
            Some(number) if number != Tasks::INIT && self.ids.is_empty() => Err(Errno::EINVAL),
            _ => Tasks::free_number(self.last, wanted, |number| self.ids.contains_key(number)),
        }
    }
}

impl PartialEq for PidNamespace {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}
