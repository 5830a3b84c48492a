//! Address spaces: the map of what is where. The platform does the paging.
//!
//! A change holds `changing` from its checks to its end, and so may wait for a stub. It locks the
//! map itself only to write down what the platform has done, so readers never wait for long. The
//! stub may lie about what it did: the map is what the guest is *told*, and no safety rests on it.

mod advice;
mod attach;
mod barrier;
mod code;
mod deferred;
mod heap;
mod lock;
mod map;
mod mapping;
mod mmap;
mod nodes;
mod patches;
mod remap;
mod remote;
mod residency;
mod restore;
mod save;
mod shared;
mod stack;

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use advice::Advice;
pub(crate) use code::{Code, CodeCache};
pub(crate) use deferred::Undo;
use map::Map;
pub use mapping::{Mapping, Marks, Object};
pub use mmap::MapRequest;
pub use nodes::{NodePolicy, NodeSet};
use ravelin_abi::memory::Prot;
use ravelin_abi::{Errno, GuestAddr, GuestRange, Result};
use ravelin_platform::{AddressSpace, Change, Context, GUEST_RANGE, Resident, VDSO};
pub use residency::{Footprint, PageMap};

use crate::limits::{ResourceKind, Share};
use crate::snapshot::Persist;
use crate::sync::{Mutex, MutexGuard, RwLock, rank};
use crate::vfs::Executable;
use crate::{CurrentTask, Kernel};
pub(crate) use restore::{SavedSpace, SavedSpaces};
pub use shared::SharedMemory;
pub(crate) use shared::{ResidentPages, SharedWindows};

pub struct Memory {
    /// `None` for a kernel task, which has no stub.
    space: Option<Arc<dyn AddressSpace>>,
    changing: Mutex<patches::Patches, { rank::MEMORY_CHANGE }>,
    traps: patches::TrapCounts,
    map: RwLock<Map, { rank::MEMORY_MAP }>,
    /// Goes up with every change to the map.
    generation: AtomicU64,
    /// The share of the quota on mappings, taken at the first change.
    share: Mutex<Option<Share>>,
    image: Arc<Image>,
    /// The membarrier(2) commands for which the address space has registered.
    barriers: AtomicU32,
    /// Whether tasks of the same user may look inside.
    pub is_dumpable: AtomicBool,
    /// The uptime at which the program first called sysinfo(2).
    pub(crate) first_asked_size: OnceLock<Duration>,
    pub aio: crate::aio::Contexts,
}

/// Where the loader put a program.
#[derive(Default, Persist)]
pub struct Image {
    pub executable: Option<Executable>,
    pub code: GuestRange,
    pub data: GuestRange,
    pub heap_start: GuestAddr,
    /// The first stack pointer.
    pub stack: GuestAddr,
    pub args: GuestRange,
    pub env: GuestRange,
    pub auxv: Vec<[u64; 2]>,
}

/// The private range that a task last found writable, and the generation of the map at the time.
#[derive(Clone, Copy, Default)]
pub(crate) struct WritableRange(GuestRange, u64);

/// Exclusive access for changing an address space.
struct Editor<'a> {
    task: &'a CurrentTask,
    memory: &'a Memory,
    patches: MutexGuard<'a, patches::Patches>,
    may_defer: bool,
}

impl Memory {
    /// An address space with nothing in it.
    pub(crate) fn new(space: Option<Arc<dyn AddressSpace>>) -> Self {
        Self {
            space,
            changing: Mutex::default(),
            traps: Default::default(),
            map: RwLock::new(Map::new()),
            generation: 1.into(),
            share: Mutex::default(),
            image: Arc::default(),
            barriers: 0.into(),
            is_dumpable: true.into(),
            first_asked_size: OnceLock::new(),
            aio: Default::default(),
        }
    }

    /// An address space in which the loader has made `mappings`. Later ones go below `top`.
    pub(crate) fn loaded(
        space: Arc<dyn AddressSpace>,
        mappings: impl IntoIterator<Item = (GuestRange, Mapping)>,
        code: Vec<Code>,
        top: GuestAddr,
        image: Image,
    ) -> Self {
        let mut memory = Self::new(Some(space));
        let map = memory.map.get_mut();
        (map.top, map.heap_end) = (top, image.heap_start);
        for (range, mapping) in mappings {
            map.insert(range, mapping);
        }
        for code in code {
            if let Some(trampolines) = code.trampolines() {
                map.insert(trampolines, Mapping::trampolines());
                map.update(code.range, |it| it.marks |= Marks::PATCHED_COPY);
            }
            memory.changing.get_mut().add(code);
        }
        Self { image: Arc::new(image), ..memory }
    }

    pub fn image(&self) -> &Image {
        &self.image
    }

    /// The most bytes that have been mapped at once.
    pub fn peak_size(&self) -> u64 {
        self.map.read().peak_size
    }

    /// The program break.
    pub fn heap_end(&self) -> GuestAddr {
        self.map.read().heap_end
    }

    /// Whether this address space may be able to write memory that others see.
    pub(crate) fn shares_writable_memory(&self) -> bool {
        self.map.read().has_shared_writable
    }

    /// In order of address.
    pub fn mappings(&self) -> Vec<(GuestRange, Mapping)> {
        self.map.read().all().map(|(range, mapping)| (range, mapping.clone())).collect()
    }

    pub fn mapping_at(&self, address: GuestAddr) -> Option<(GuestRange, Mapping)> {
        self.map.read().at(address).map(|(range, mapping)| (range, mapping.clone()))
    }

    /// The first mapping that ends above `address` and is wanted.
    pub fn next_mapping(
        &self,
        address: GuestAddr,
        is_wanted: impl Fn(&Mapping) -> bool,
    ) -> Option<(GuestRange, Mapping)> {
        let map = self.map.read();
        let above = GuestRange::new(address.min(VDSO.end), VDSO.end);
        let (part, _) = map.within(above).find(|(_, it)| is_wanted(it))?;
        map.at(part.start).map(|(range, mapping)| (range, mapping.clone()))
    }

    pub(crate) fn is_trampoline(&self, address: GuestAddr) -> bool {
        self.map.read().at(address).is_some_and(|(_, it)| it.object == Object::Trampolines)
    }

    fn space(&self) -> Result<&dyn AddressSpace> {
        self.space.as_deref().ok_or(Errno::ESRCH)
    }

    pub fn resident(&self) -> Resident {
        self.space().map(|it| it.resident()).unwrap_or_default()
    }

    /// Has the host show the stub with the program's arguments, or else with `name`. Gives the stub.
    pub(crate) fn show_command_line(&self, name: &[u8]) -> Option<ravelin_platform::HostPid> {
        let args = self.image.args;
        let mut title = vec![0; args.len().min(ravelin_abi::PAGE_SIZE) as usize];
        self.read_remote(args.start, &mut title);
        title.iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = b' ');
        let title = Some(title.trim_ascii()).filter(|it| !it.is_empty());
        self.space().ok()?.set_title(title.unwrap_or(name))
    }

    /// Why the platform has killed the stub, if it has.
    pub(crate) fn take_diagnosis(&self) -> Option<String> {
        self.space.as_ref()?.take_diagnosis()
    }

    /// What all threads that have ever run here have used.
    pub(crate) fn cpu_time(&self) -> Duration {
        self.space().map(|it| it.cpu_time().total()).unwrap_or_default()
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.space().is_ok_and(|it| it.is_gone())
    }

    /// Ends the stub at once, and so every thread that uses it. Returns the stub.
    pub(crate) fn kill(&self) -> Option<Arc<dyn AddressSpace>> {
        self.space.clone().inspect(|it| it.kill())
    }

    /// How many bytes at the start of `range` allow any of `prot`.
    pub(crate) fn accessible_len(&self, range: GuestRange, prot: Prot) -> usize {
        self.map.read().prefix(range, |mapping| mapping.prot.intersects(prot)).len() as usize
    }
}

impl Kernel {
    /// Lists each address space once, however many threads use it.
    pub(crate) fn address_spaces(&self) -> Vec<Arc<Memory>> {
        spaces_of(&self.tasks().threads())
    }
}

pub(crate) fn spaces_of(threads: &[Arc<crate::task::Task>]) -> Vec<Arc<Memory>> {
    let mut all: Vec<_> = threads.iter().filter_map(|it| it.memory()).collect();
    all.sort_by_key(Arc::as_ptr);
    all.dedup_by_key(|memory| Arc::as_ptr(memory));
    all
}

impl CurrentTask {
    fn edit_memory<T>(&self, edit: impl FnOnce(&mut Editor) -> T) -> T {
        let memory = self.memory();
        let patches = memory.changing.lock();
        edit(&mut Editor { task: self, memory: &memory, patches, may_defer: false })
    }

    /// Whether `range` lies in one private, writable mapping, where a write is all but sure to work.
    pub(crate) fn is_plainly_writable(&self, range: GuestRange) -> bool {
        let memory = self.memory();
        let (WritableRange(known, then), now) =
            (self.writable.get(), memory.generation.load(Ordering::Acquire));
        if then == now && known.covers(range) {
            return true;
        }
        let map = memory.map.read();
        let found =
            map.at(range.start).filter(|(_, it)| it.prot.contains(Prot::WRITE) && !it.is_shared());
        found.is_some_and(|(whole, _)| {
            self.writable.set(WritableRange(whole, now));
            whole.covers(range)
        })
    }

    /// A copy of this task's address space, and its one thread.
    pub(crate) fn fork_memory(&self) -> Result<(Box<dyn Context>, Arc<Memory>)> {
        self.edit_memory(|Editor { memory, patches, .. }| {
            let share = self.quota(ResourceKind::Mappings).take(memory.map.read().count() as u64)?;
            let context = self.context()?.fork()?;
            self.note_attachments(GUEST_RANGE, true);
            let child = Memory {
                changing: Mutex::new(patches.clone()),
                map: RwLock::new(memory.map.read().fork()),
                share: Mutex::new(Some(share)),
                image: memory.image.clone(),
                barriers: memory.barriers.load(Ordering::Relaxed).into(),
                is_dumpable: memory.is_dumpable.load(Ordering::Relaxed).into(),
                first_asked_size: memory.first_asked_size.clone(),
                ..Memory::new(Some(context.space()))
            };
            Ok((context, Arc::new(child)))
        })
    }
}

impl Editor<'_> {
    fn look<T>(&self, look: impl FnOnce(&Map) -> T) -> T {
        look(&self.memory.map.read())
    }

    /// Has the platform make a change. The caller then records it in the map.
    fn order(&self, change: Change) -> Result<()> {
        self.task.context()?.change(&[change])
    }

    /// Records a change to what is in `range`.
    fn record(&self, range: GuestRange, change: impl FnOnce(&mut Map)) {
        // The last close of a file takes locks that rank below the map's.
        let _replaced = self.look(|map| map.pieces(range));
        let mut map = self.memory.map.write();
        change(&mut map);
        let new_share = || self.task.quota(ResourceKind::Mappings).share();
        self.memory.share.lock().get_or_insert_with(new_share).settle(map.count() as u64);
        self.memory.generation.fetch_add(1, Ordering::Release);
    }
}
