//! Notices changes to the format, which follows from the source.

use std::fs;
use std::path::Path;

/// The checksum of all that defines format [`VERSION`](super::VERSION).
const DEFINITIONS: u32 = 1_742_456_796;

/// Collects the types that derive `Persist`, and the code that saves or loads by hand, without comments.
fn collect(path: &Path, items: &mut Vec<String>) {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.for_each(|it| collect(&it.unwrap().path(), items));
    }
    let text = fs::read_to_string(path).unwrap_or_default();
    let mut item = String::new();
    for line in text.lines().filter(|it| !it.trim_start().starts_with("//")) {
        item.extend(line.split_whitespace());
        if !line.starts_with(' ') && line.ends_with(['}', ';']) {
            let is_derived = item.starts_with("#[derive") && item.contains("Persist");
            let is_by_hand = item.contains("&mutSaver") || item.contains("&mutLoader");
            let item = std::mem::take(&mut item);
            items.extend((is_derived || is_by_hand).then_some(item));
        }
    }
}

#[test]
fn the_format_changes_only_on_purpose() {
    let mut items = Vec::new();
    collect(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &mut items);
    items.retain(|it| !it.contains("is_by_hand"));
    items.sort();
    // A restored thread may be in the vDSO, and the C library has the addresses of its functions.
    let vdso = include_str!("../../../platform/src/arch/x86_64/vdso.S").lines();
    let code = vdso.flat_map(|line| line.split("//").next()).flat_map(str::split_whitespace);
    items.push(code.collect());
    assert_eq!(
        crc32fast::hash(items.concat().as_bytes()),
        DEFINITIONS,
        "Something that is saved has changed. If the saved bytes or their meaning differ, follow \
         \"Changing the format\" in docs/internals/snapshots.md. Then update DEFINITIONS."
    );
}
