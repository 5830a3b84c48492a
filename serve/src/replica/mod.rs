//! What a server does as one replica of a [cluster](crate::cluster): it passes requests on, takes up the
//! sandboxes that others have left, and hands its own over before it ends.

mod adoption;
mod drain;
mod routing;

pub use self::routing::{Destination, Place, Routed, take_hops};
use crate::cluster::Cluster;
use crate::server::Server;

impl Cluster {
    /// Whether this replica takes another sandbox.
    pub fn has_room(&self, server: &Server) -> bool {
        !self.is_draining() && server.room.load(&server.sandboxes) < 1.0
    }
}
