//! Links, addresses and routes: rtnetlink(7).

use std::net::IpAddr;

use ravelin_abi::netlink::rt_class_t::{RT_TABLE_LOCAL, RT_TABLE_MAIN};
use ravelin_abi::netlink::rt_scope_t::{RT_SCOPE_HOST, RT_SCOPE_UNIVERSE};
use ravelin_abi::netlink::rtattr_type_t::{RTA_DST, RTA_OIF, RTA_PREFSRC, RTA_TABLE};
use ravelin_abi::netlink::*;
use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, Result, net};

use super::message::{Body, Reply, Request};
use crate::CurrentTask;
use crate::net::interface::{Interface, LOOPBACK, Prefix};
use crate::net::options::decode;
use crate::net::{Network, inet};

const NEW_LINK: u16 = RTM_NEWLINK as u16;
const GET_LINK: u16 = RTM_GETLINK as u16;
const SET_LINK: u16 = RTM_SETLINK as u16;
const GET_ADDRESS: u16 = RTM_GETADDR as u16;
const GET_ROUTE: u16 = RTM_GETROUTE as u16;

pub fn answer(task: &CurrentTask, request: Request, reply: &mut Reply) -> Result<()> {
    let (network, kind) = (task.kernel().network(), request.header.kind);
    let Some(&family) = request.body.first() else { return Ok(()) };
    let is_wanted = |it: Prefix| family == net::AF_UNSPEC as u8 || family == it.family() as u8;
    // Each kind of object has four messages in a row: new, delete, get and set.
    let (new, is_question) = (kind & !3, kind & 3 == 2);
    if !is_question {
        task.credentials().require(Caps::NET_ADMIN)?;
    }
    let addresses =
        network.interfaces().flat_map(|on| on.addresses.iter().map(move |it| (on, *it)));
    let addresses = addresses.filter(|&(_, prefix)| is_wanted(prefix));
    match (kind, is_question && request.is_dump()) {
        (GET_LINK, true) => reply.dump(new, network.interfaces().map(|it| link(network, it))),
        (GET_LINK, false) => reply.one(new, link(network, named_link(network, request)?)),
        (GET_ADDRESS, true) => reply.dump(new, addresses.map(|(on, it)| address(on, it))),
        (GET_ROUTE, true) => reply.dump(new, addresses.flat_map(|(on, it)| routes(on, it))),
        (GET_ROUTE, false) => reply.one(new, find_route(family, request)?),
        (NEW_LINK | SET_LINK, _) => set_link(network, request)?,
        // There are no neighbours, rules, queues or the like.
        (_, true) => reply.dump(new, []),
        _ => return Err(Errno::EOPNOTSUPP),
    }
    Ok(())
}

fn named_link(network: &Network, request: Request) -> Result<&'static Interface> {
    let name = request.attribute::<LinkMessage>(IFLA_IFNAME as u16);
    match decode::<LinkMessage>(request.body)?.index {
        0 => network.interface_named(name.unwrap_or_default()),
        index => network.interface(index),
    }
}

/// Succeeds only if there is nothing to do, as for `ip link set lo up`.
fn set_link(network: &Network, request: Request) -> Result<()> {
    let LinkMessage { flags, change, .. } = decode(request.body)?;
    if request.attributes::<LinkMessage>().any(|(kind, _)| kind != IFLA_IFNAME as u16) {
        return Err(Errno::EOPNOTSUPP);
    }
    let mask = if change == 0 && flags != 0 { u32::MAX } else { change };
    named_link(network, request)?.set_flags(flags, mask)
}

fn link(network: &Network, interface: &Interface) -> Body {
    const UNKNOWN_STATE: u8 = 0;
    let (&Interface { index, hardware, flags, .. }, traffic) =
        (interface, network.traffic(interface));
    let mut counts = [0; 25];
    counts[..4].copy_from_slice(&[traffic.packets, traffic.packets, traffic.bytes, traffic.bytes]);
    Body::new(LinkMessage { index, hardware, flags: flags.bits(), ..LinkMessage::default() })
        .with_text(IFLA_IFNAME as u16, interface.name)
        .with(IFLA_TXQLEN as u16, &Interface::QUEUE_LEN)
        .with(IFLA_OPERSTATE as u16, &UNKNOWN_STATE)
        .with(IFLA_LINKMODE as u16, &0u8)
        .with(IFLA_MTU as u16, &interface.mtu)
        .with(IFLA_GROUP as u16, &0u32)
        .with(IFLA_CARRIER as u16, &1u8)
        .with_text(IFLA_QDISC as u16, "noqueue")
        .with(IFLA_ADDRESS as u16, &[0u8; 6])
        .with(IFLA_BROADCAST as u16, &[0u8; 6])
        .with(IFLA_STATS64 as u16, &counts)
        .with(IFLA_STATS as u16, &counts.map(|count| count as u32)[..24])
}

fn address(on: &Interface, prefix: Prefix) -> Body {
    const FOR_EVER: [u32; 4] = [u32::MAX, u32::MAX, 0, 0];
    let body = Body::new(AddressMessage {
        family: prefix.family() as u8,
        prefix_len: prefix.1,
        flags: IFA_F_PERMANENT as u8,
        scope: if on.is_loopback() { RT_SCOPE_HOST } else { RT_SCOPE_UNIVERSE } as u8,
        index: on.index,
    });
    let mut body = body.with(IFA_ADDRESS as u16, &prefix.octets()[..]);
    if prefix.0.is_ipv4() {
        body =
            body.with(IFA_LOCAL as u16, &prefix.octets()[..]).with_text(IFA_LABEL as u16, on.name);
    }
    body.with(IFA_FLAGS as u16, &IFA_F_PERMANENT).with(IFA_CACHEINFO as u16, &FOR_EVER)
}

/// The routes that come with an address.
fn routes(on: &Interface, own: Prefix) -> Vec<Body> {
    let mut targets = vec![own.network(), Prefix::host(own.0)];
    targets.dedup_by_key(|target| target.1);
    targets.into_iter().map(|target| route(on, target, own.0, RT_TABLE_LOCAL as u8)).collect()
}

fn find_route(family: u8, request: Request) -> Result<Body> {
    let target = request.attribute::<RouteMessage>(RTA_DST as u16).unwrap_or(&[0; 16]);
    let target = match family.into() {
        net::AF_INET => IpAddr::from(decode::<[u8; 4]>(target)?),
        net::AF_INET6 => IpAddr::from(decode::<[u8; 16]>(target)?),
        _ => return Err(Errno::EOPNOTSUPP),
    };
    if !target.is_loopback() && !target.is_unspecified() {
        return Err(Errno::ENETUNREACH);
    }
    let source = inet::address::loopback(target);
    Ok(route(&LOOPBACK, Prefix::host(target), source, RT_TABLE_MAIN as u8))
}

fn route(on: &Interface, target: Prefix, source: IpAddr, table: u8) -> Body {
    // The answer to a lookup is in the main table, and has no protocol or scope of its own.
    let is_entry = table == RT_TABLE_LOCAL as u8;
    let is_near = is_entry && on.is_loopback() && source.is_ipv4();
    let body = Body::new(RouteMessage {
        family: target.family() as u8,
        target_len: target.1,
        table,
        protocol: if is_entry { RTPROT_KERNEL } else { RTPROT_UNSPEC } as u8,
        scope: if is_near { RT_SCOPE_HOST } else { RT_SCOPE_UNIVERSE } as u8,
        kind: if on.is_loopback() { RTN_LOCAL } else { RTN_UNICAST } as u8,
        flags: if is_entry { 0 } else { RTM_F_CLONED },
        ..RouteMessage::default()
    });
    body.with(RTA_TABLE as u16, &u32::from(table))
        .with(RTA_DST as u16, &target.octets()[..])
        .with(RTA_PREFSRC as u16, &Prefix::host(source).octets()[..])
        .with(RTA_OIF as u16, &on.index)
}
