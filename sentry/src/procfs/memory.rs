//! The files that look into a task's address space. Those of a task that has none are empty.

use std::sync::Arc;

use ravelin_abi::memory::Prot;
use ravelin_abi::{GuestRange, PAGE_SIZE, Result};
use zerocopy::IntoBytes;

use super::entry::Subject;
use super::text::Text;
use crate::mm::{Mapping, Memory, Object};
use crate::vfs::FileId;

/// The names in `maps` start after this many characters.
const NAME_COLUMN: usize = 73;

pub fn maps(it: &Subject, out: &mut Text) -> Result<()> {
    let Some(memory) = it.task.memory() else { return Ok(()) };
    for (range, mapping) in memory.mappings() {
        let (FileId { device, number }, name) = identify(it, &memory, range, &mapping);
        let allows = |prot, letter| if mapping.prot.contains(prot) { letter } else { '-' };
        let head = format!(
            "{:08x}-{:08x} {}{}{}{} {:08x} {device} {number} ",
            range.start.0,
            range.end.0,
            allows(Prot::READ, 'r'),
            allows(Prot::WRITE, 'w'),
            allows(Prot::EXEC, 'x'),
            if mapping.is_shared() { 's' } else { 'p' },
            mapping.offset_at(range.start),
        );
        let width = if name.is_empty() { 0 } else { NAME_COLUMN };
        write!(out, "{head:width$}");
        out.push_escaped(&name, b"\n");
        writeln!(out);
        if out.is_full() {
            break;
        }
    }
    Ok(())
}

fn identify(
    it: &Subject,
    memory: &Memory,
    range: GuestRange,
    mapping: &Mapping,
) -> (FileId, Vec<u8>) {
    let image = memory.image();
    let heap = GuestRange::new(image.heap_start, memory.heap_end());
    let (number, name) = match &mapping.object {
        Object::File(file) => return (file.inode().id(), file.location().path(it.reader)),
        Object::SharedMemory(number) => (*number, "/dev/zero (deleted)"),
        Object::Segment(segment) => {
            let id = FileId { number: segment.id as u64, ..FileId::default() };
            return (id, format!("/SYSV{:08x} (deleted)", segment.key()).into());
        }
        Object::Vdso => (0, "[vdso]"),
        Object::Trampolines => (0, "[anon:ravelin]"),
        Object::Anonymous if range.contains(image.stack) => (0, "[stack]"),
        Object::Anonymous if range.overlaps(heap) => (0, "[heap]"),
        Object::Anonymous => (0, ""),
    };
    (FileId { number, ..FileId::default() }, name.into())
}

pub fn cmdline(it: &Subject, out: &mut Text) -> Result<()> {
    let Some(memory) = it.task.memory() else { return Ok(()) };
    let (args, env) = (memory.image().args, memory.image().env);
    let mut text = read(it, &memory, args);
    // A program that gives itself a long title writes over the last NUL, into its environment.
    if text.last().is_some_and(|&last| last != 0) {
        if args.end == env.start {
            text.extend(read(it, &memory, GuestRange::at(env.start, env.len().min(PAGE_SIZE))));
        }
        text.truncate(text.iter().position(|&byte| byte == 0).map_or(text.len(), |at| at + 1));
    }
    out.push(&text);
    Ok(())
}

pub fn environ(it: &Subject, out: &mut Text) -> Result<()> {
    it.task.memory().inspect(|memory| out.push(&read(it, memory, memory.image().env)));
    Ok(())
}

pub fn auxv(it: &Subject, out: &mut Text) -> Result<()> {
    it.task.memory().inspect(|memory| out.push(memory.image().auxv.as_bytes()));
    Ok(())
}

/// Reads a range that the loader chose, or nothing if the program has unmapped it.
fn read(it: &Subject, memory: &Arc<Memory>, range: GuestRange) -> Vec<u8> {
    let mut bytes = vec![0; range.len() as usize];
    // A task can read its own memory even on a host that denies it that of others.
    let is_own = Arc::ptr_eq(memory, &it.reader.memory());
    let result = match is_own {
        true => it.reader.read_bytes(range.start, &mut bytes),
        false => memory.read(range.start, &mut bytes),
    };
    result.map(|()| bytes).unwrap_or_default()
}
