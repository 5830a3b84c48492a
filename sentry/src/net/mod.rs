//! Sockets.

#[derive(Default)]
pub struct Network;
