//! The text of a file that is made up when it is read.

use std::sync::Arc;

use ravelin_abi::Result;

use crate::CurrentTask;
use crate::limits::{ResourceKind, Share};
use crate::snapshot::Persist;
use crate::sync::Mutex;

/// What the last read from the start has rendered. Later reads go on in that, so a reader that takes
/// the text in pieces gets each line whole and once.
#[derive(Default, Persist)]
pub struct Rendering(Mutex<Option<Arc<ChargedText>>>);

type ChargedText = (Vec<u8>, Share);

impl Rendering {
    pub fn read(
        &self,
        task: &CurrentTask,
        offset: u64,
        buffer: &mut [u8],
        render: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<usize> {
        let known = self.0.lock().clone().filter(|_| offset > 0);
        let text = match known {
            Some(text) => text,
            None => {
                *self.0.lock() = None;
                let text = render()?;
                let share = task.quota(ResourceKind::Snapshots).take(text.len() as u64)?;
                self.0.lock().insert(Arc::new((text, share))).clone()
            }
        };
        let rest = text.0.get(offset as usize..).unwrap_or_default();
        let len = rest.len().min(buffer.len());
        buffer[..len].copy_from_slice(&rest[..len]);
        Ok(len)
    }
}
