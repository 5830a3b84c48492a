//! The Sentry's part in `--changes`: it fills its overlays at boot, and lists them when asked.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::vec;

use ravelin_abi::{Errno, Gid, Uid};
use ravelin_sentry::fs::kept::{self, Overlay, Piece, Record};
use ravelin_sentry::task::Job;
use ravelin_sentry::vfs::{CHUNK, Inode};
use ravelin_sentry::{CurrentTask, fs};

use crate::changes::run::Handover;
use crate::changes::run::wire::Frame;
use crate::failure::Result;
use crate::spec::SandboxSpec;

pub struct Restorer {
    records: vec::IntoIter<Vec<Record>>,
    /// The number of the grant, and its root once that is needed.
    blobs: (u32, Option<Arc<Inode>>),
    overlays: Vec<Overlay>,
    /// Listing overlays that are half filled would lose the other half.
    filled: Arc<OnceLock<Vec<Overlay>>>,
}

impl Restorer {
    /// Also starts the thread that waits for the launcher's question.
    pub fn start(handover: Handover, spec: &SandboxSpec, command: Job) -> Result<Self> {
        let Handover { records, launcher } = handover;
        let filled = Arc::<OnceLock<_>>::default();
        let overlays = filled.clone();
        super::job::spawn("changes", move || _ = answer(launcher, &command, &overlays))?;
        let blobs = (spec.mounts.iter().filter_map(|it| it.grant()).count() as u32, None);
        Ok(Self { records: records.into_iter(), blobs, overlays: Vec::new(), filled })
    }

    /// For each overlay in turn, before it is mounted.
    pub fn fill(&mut self, task: &CurrentTask, overlay: Overlay) -> Result<(), Errno> {
        if let Some(records) = self.records.next().filter(|records| !records.is_empty()) {
            let blobs = match &mut self.blobs {
                (_, Some(root)) => root,
                (grant, root) => root.insert(fs::host(task, *grant, (Uid::ROOT, Gid::ROOT))?),
            };
            kept::restore(task, &overlay, blobs, &records)?;
        }
        self.overlays.push(overlay);
        Ok(())
    }

    pub fn finish(self) {
        let _ = self.filled.set(self.overlays);
    }
}

fn answer(launcher: OwnedFd, command: &Job, overlays: &OnceLock<Vec<Overlay>>) -> io::Result<()> {
    let mut launcher = File::from(launcher);
    launcher.read_exact(&mut [0])?;
    command.end_all();
    let mut out = BufWriter::with_capacity(CHUNK, launcher);
    let mut overlays = overlays.get().into_iter().flatten();
    let listed = overlays.try_for_each(|overlay| {
        Frame::Overlay.write(&mut out).map_err(|_| Errno::EPIPE)?;
        kept::export(overlay, &mut |piece| send(&mut out, piece).map_err(|_| Errno::EPIPE))
    });
    listed
        .map_or_else(|errno| Frame::Failed(errno.to_string()), |()| Frame::End)
        .write(&mut out)?;
    out.flush()
}

fn send(out: &mut impl Write, piece: Piece) -> io::Result<()> {
    match piece {
        Piece::Name(record) => Frame::Name(record).write(out),
        Piece::Linked(record) => Frame::Linked(record).write(out),
        Piece::TooLong => Frame::TooLong.write(out),
        Piece::Data(offset, bytes) => {
            Frame::Data { offset, len: bytes.len() as u32 }.write(out)?;
            out.write_all(bytes)
        }
    }
}
