//! Makes new files durable: a few one by one, and many with their whole file system.

use std::fs::File;
use std::{io, mem};

const FEW: usize = 32;

#[derive(Default)]
pub struct Unflushed(Vec<File>);

impl Unflushed {
    pub fn add(&mut self, file: File) {
        if self.0.len() <= FEW {
            self.0.push(file);
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let files = mem::take(&mut self.0);
        match files.get(FEW) {
            Some(file) => Ok(rustix::fs::syncfs(file)?),
            None => files.iter().try_for_each(File::sync_all),
        }
    }
}
