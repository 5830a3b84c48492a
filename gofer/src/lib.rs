//! The host file broker.
pub struct Client;
