//! A unified diff in git's form, which `git apply` and `patch -p1` accept.
//!
//! What those cannot or must not apply is in lines that start with `#`, which they pass over:
//! warnings, folders, special files, and all changes to system folders.

use std::fmt::Display;
use std::io::{self, Write};
use std::ops::Range;

use ravelin_abi::fs::FileType;
use similar::{DiffOp, DiffTag};

use super::lines::Comparison;
use super::paint::{Colour, Painter, quote};
use super::{Change, Form, type_name};
use crate::changes::entry::Version;

const CONTEXT: usize = 3;

#[derive(Default)]
pub struct Patch {
    is_in_system: bool,
}

/// One side of a file's patch: its version, and its text unless that is binary.
type Side<'a> = Option<(&'a Version, Option<&'a [u8]>)>;

/// Writes the patch of one path.
struct Section<'a> {
    out: &'a mut Painter,
    path: &'a [u8],
    is_system: bool,
}

impl Form for Patch {
    fn add(&mut self, change: &Change, out: &mut Painter) -> io::Result<()> {
        let Change { path, entry, is_system, .. } = *change;
        if is_system && !std::mem::replace(&mut self.is_in_system, true) {
            out.line(Colour::Yellow, "# In system folders, which ravelin apply leaves alone:")?;
        }
        change.remarks().try_for_each(|it| out.line(Colour::Yellow, format_args!("# {it}")))?;
        let texts = change.texts.as_ref();
        let old = entry.old.as_ref().map(|it| (it, texts.map(|it| &it.old[..])));
        let new = entry.new.as_ref().map(|it| (it, texts.map(|it| &it.new[..])));
        let pairs = match old.zip(new) {
            Some(((a, _), (b, _))) if a.kind() != b.kind() => vec![(old, None), (None, new)],
            _ => vec![(old, new)],
        };
        let mut section = Section { out, path, is_system };
        pairs.into_iter().try_for_each(|(old, new)| match old.or(new).map(|(it, _)| it.kind()) {
            Some(FileType::Regular | FileType::Symlink) => section.file(old, new),
            Some(FileType::Directory) if change.is_implied => Ok(()),
            _ => section.note(old.map(|(it, _)| it), new.map(|(it, _)| it)),
        })
    }

    fn finish(&mut self, _: &mut Painter) -> io::Result<()> {
        Ok(())
    }
}

impl Section<'_> {
    fn note(&mut self, old: Option<&Version>, new: Option<&Version>) -> io::Result<()> {
        let (path, mode) = (quote("", self.path), Version::permissions);
        let text = match (old, new) {
            (Some(old), Some(new)) => {
                format!(
                    "changed {} {path}, mode {:04o} to {:04o}",
                    type_name(new),
                    mode(old),
                    mode(new)
                )
            }
            (None, Some(new)) => format!("added {} {path}, mode {:04o}", type_name(new), mode(new)),
            (old, None) => format!("removed {} {path}", old.map_or("", type_name)),
        };
        self.out.line(Colour::Bold, format_args!("# {text}"))
    }

    fn file(&mut self, old: Side, new: Side) -> io::Result<()> {
        let texts = [old, new].map(|side| side.map_or(Some(&b""[..]), |(_, text)| text));
        let hunks = texts[0].zip(texts[1]).map(|(old, new)| Comparison::new(old, new));
        let mut lines = texts.iter().flatten().flat_map(|it| it.split(|&byte| byte == b'\n'));
        if lines.any(|line| self.out.alters_patch(line)) {
            let path = quote("", self.path);
            let note =
                format!("# {path} has control characters, spelled out here; --raw keeps them");
            self.out.line(Colour::Yellow, note)?;
        }

        let [a, b] = ["a/", "b/"].map(|it| quote(if self.is_system { "" } else { it }, self.path));
        self.line(Colour::Bold, format_args!("diff --git {a} {b}"))?;
        match [old, new].map(|side| side.map(|(version, _)| mode(version))) {
            [None, Some(mode)] => {
                self.line(Colour::Bold, format_args!("new file mode {mode:o}"))?
            }
            [Some(mode), None] => {
                self.line(Colour::Bold, format_args!("deleted file mode {mode:o}"))?
            }
            [Some(old), Some(new)] if old != new => {
                self.line(Colour::Bold, format_args!("old mode {old:o}"))?;
                self.line(Colour::Bold, format_args!("new mode {new:o}"))?;
            }
            _ => {}
        }
        if old.zip(new).is_some_and(|((old, _), (new, _))| old.content == new.content) {
            return Ok(());
        }
        self.index(old, new)?;
        let [a, b] = [(old, a), (new, b)].map(|(side, it)| side.map_or("/dev/null".into(), |_| it));
        let Some(Comparison { old, new, steps }) = hunks else {
            return self.line(Colour::Plain, format_args!("Binary files {a} and {b} differ"));
        };
        for (marks, name) in [("---", a), ("+++", b)].into_iter().filter(|_| !steps.is_empty()) {
            // The tab tells patch where the name ends.
            let end = if name.contains(' ') { "\t" } else { "" };
            self.line(Colour::Bold, format_args!("{marks} {name}{end}"))?;
        }
        similar::group_diff_ops(steps, CONTEXT).iter().try_for_each(|it| self.hunk(it, &old, &new))
    }

    /// From this line patch learns that a file is a symlink, or is empty on one side and absent on the
    /// other. It knows git's hash of nothing, and any other will do for the rest.
    fn index(&mut self, old: Side, new: Side) -> io::Result<()> {
        let hash = |side: Side| match side {
            None => "0000000".into(),
            Some((_, Some([]))) => "e69de29".into(),
            Some((version, text)) => {
                let digest = version.blob().map(|(digest, _)| digest.name());
                format!(
                    "{:.7}",
                    digest.unwrap_or_else(|| blake3::hash(text.unwrap_or(b"")).to_string())
                )
            }
        };
        let kept = old.zip(new).map(|((old, _), (new, _))| [old, new].map(mode));
        let kept = kept.filter(|[old, new]| old == new).map(|[mode, _]| format!(" {mode:o}"));
        let (old, new, kept) = (hash(old), hash(new), kept.unwrap_or_default());
        self.line(Colour::Bold, format_args!("index {old}..{new}{kept}"))
    }

    fn hunk(&mut self, steps: &[DiffOp], old: &[&[u8]], new: &[&[u8]]) -> io::Result<()> {
        let (Some(first), Some(last)) = (steps.first(), steps.last()) else { return Ok(()) };
        let before = span(first.old_range().start..last.old_range().end);
        let after = span(first.new_range().start..last.new_range().end);
        self.line(Colour::Cyan, format_args!("@@ -{before} +{after} @@"))?;
        steps.iter().try_for_each(|step| match step.tag() {
            DiffTag::Equal => self.text(Colour::Plain, b" ", &old[step.old_range()]),
            _ => {
                self.text(Colour::Red, b"-", &old[step.old_range()])?;
                self.text(Colour::Green, b"+", &new[step.new_range()])
            }
        })
    }

    fn text(&mut self, colour: Colour, mark: &[u8], lines: &[&[u8]]) -> io::Result<()> {
        for line in lines {
            let whole = line.strip_suffix(b"\n");
            let (margin, text) = (self.margin(), self.out.spell(whole.unwrap_or(line)));
            self.out.paint(colour, &[margin.as_bytes(), mark, &text])?;
            self.out.write_all(b"\n")?;
            if whole.is_none() {
                self.line(Colour::Plain, "\\ No newline at end of file")?;
            }
        }
        Ok(())
    }

    fn line(&mut self, colour: Colour, text: impl Display) -> io::Result<()> {
        self.out.line(colour, format_args!("{}{text}", self.margin()))
    }

    fn margin(&self) -> &'static str {
        if self.is_system { "# " } else { "" }
    }
}

/// To git, a symlink has no permissions.
fn mode(version: &Version) -> u32 {
    if version.kind() == FileType::Symlink { version.kind() as u32 } else { version.meta.mode }
}

fn span(lines: Range<usize>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => format!("{}", lines.start + 1),
        len => format!("{},{len}", lines.start + 1),
    }
}
