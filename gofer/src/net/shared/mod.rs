//! The network gofer of a container, which shares the network namespace that it is in.
//!
//! That namespace is the policy: the guest may reach all that it reaches, and take any port in it.
//! The gofer still does all the aiming. It keeps each socket that it binds, gives the Sentry a copy
//! to move bytes on, and listens, connects and sends to an address on request.

mod client;
mod protocol;
mod server;
mod survey;

pub use client::Client;
pub use protocol::{Handle, Header, Query, Service, Settings};
pub use server::Server;
