//! A node for Docker or Podman, with an image to import.

use crate::harness::{Platform, Site, User};
use crate::node::{Layout, Node, has_programs};

/// Engines keep things in these two places whatever their flags say. The applets are hard links, as in
/// the public image.
const SET_UP: &str = "
    for folder in /opt /dev/shm; do mount -t tmpfs none $folder; done
    mount --make-rshared /
    mkdir image; cd image; mkdir bin etc root; mkdir -m 1777 tmp; cp /bin/busybox bin
    bin/busybox --install bin
    echo root:x:0:0::/root:/bin/sh > etc/passwd
    tar -cf ../busybox.tar .";

/// Its folder holds `busybox.tar`. Gives nothing, and says so, without root or without `programs`.
pub fn node_with_busybox(programs: &[&str]) -> Option<Node> {
    let site = Site::new(Platform::Seccomp, User::Root).filter(|_| has_programs(programs))?;
    let node = Node::new(&site, Layout::Host);
    node.shell(SET_UP);
    Some(node)
}
