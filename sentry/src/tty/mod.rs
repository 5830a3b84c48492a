//! Terminals.

pub mod discipline;

pub struct Terminal;

impl Terminal {
    /// The leader of the session that this terminal controls has exited. No lock is held.
    pub fn session_ended(&self) {
        todo!()
    }
}
