//! The network gofer: the only process of a sandbox that connects anywhere.
//!
//! It runs apart from the file gofer, and only if the [`Policy`] allows something. The Sentry's
//! [`Client`] names an address, and the [`Broker`] answers at once, with a socket or an error:
//!
//! | The address is | The Sentry gets |
//! | --- | --- |
//! | Allowed as such | The host socket, which it cannot aim elsewhere |
//! | Allowed only by name | A Unix socket to a thread that checks and relays the bytes |
//! | [`RESOLVER`] | A Unix socket to a thread that answers for allowed names |
//!
//! A container has another gofer in its place: see [`shared`].

mod address;
mod broker;
mod client;
mod inspect;
mod policy;
mod protocol;
mod refusal;
mod relay;
mod resolver;
mod rule;
pub mod shared;
mod upstream;

pub use broker::Broker;
pub use client::{Client, Connection};
pub use policy::Policy;
pub use protocol::{RESOLVER, RESOLVER_IP, Transport};
pub use refusal::{Notices, Refusal};
pub use rule::{BadRule, Rule};
pub use upstream::HostNames;

/// Copies of `original` with a few bytes changed and sometimes cut short, the same on every run.
#[cfg(test)]
fn mutations(original: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let mut state = 1_u64;
    let mut random = move |below: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % below
    };
    (0..20_000).map(move |_| {
        let mut bytes = original.to_vec();
        (0..=random(4)).for_each(|_| bytes[random(original.len())] = random(256) as u8);
        bytes.truncate(random(4 * original.len()));
        bytes
    })
}
