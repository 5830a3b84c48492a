//! Links, addresses, routes and rules: rtnetlink(7).

use std::net::IpAddr;

use ravelin_abi::netlink::rt_class_t::{RT_TABLE_DEFAULT, RT_TABLE_LOCAL, RT_TABLE_MAIN};
use ravelin_abi::netlink::rtattr_type_t::*;
use ravelin_abi::netlink::*;
use ravelin_abi::{Errno, Result, net};
use ravelin_gofer::net::shared::Query;

use super::message::{Body, Reply, Request, attribute, attributes};
use crate::CurrentTask;
use crate::net::NetworkNamespace;
use crate::net::interface::{
    Interface, LOOPBACK_INDEX, LinkChange, LocalAddress, Prefix, RouteEntry, text,
};
use crate::net::options::decode;

const NEW_LINK: u16 = RTM_NEWLINK as u16;
const GET_LINK: u16 = RTM_GETLINK as u16;
const SET_LINK: u16 = RTM_SETLINK as u16;
const NEW_ADDRESS: u16 = RTM_NEWADDR as u16;
const DELETE_ADDRESS: u16 = RTM_DELADDR as u16;
const GET_ADDRESS: u16 = RTM_GETADDR as u16;
const NEW_ROUTE: u16 = RTM_NEWROUTE as u16;
const DELETE_ROUTE: u16 = RTM_DELROUTE as u16;
const GET_ROUTE: u16 = RTM_GETROUTE as u16;
const GET_RULE: u16 = RTM_GETRULE as u16;
const GET_NAMESPACE_ID: u16 = RTM_GETNSID as u16;
const NETNSA_NSID: u16 = 1;

pub fn answer(
    task: &CurrentTask,
    network: &NetworkNamespace,
    request: Request,
    reply: &mut Reply,
) -> Result<()> {
    let kind = request.header.kind;
    if kind >= (__RTM_MAX as u16).next_multiple_of(4) {
        return Err(Errno::EOPNOTSUPP);
    }
    let Some(&family) = request.body.first() else { return Ok(()) };
    // Linux answers for all families if it has nothing for the one that is named.
    let is_internet = matches!(family.into(), net::AF_INET | net::AF_INET6);
    let is_wanted = |it: &Body| !is_internet || it.fixed() == Some(family);
    // Each kind of object has four messages in a row: new, delete, get and set.
    let (new, is_question) = (kind & !3, kind & 3 == 2);
    if !is_question {
        network.require_admin(task)?;
    }
    let in_family = |query| network.describe(query).map(|all| all.into_iter().filter(is_wanted));
    match (kind, is_question && request.is_dump()) {
        (GET_LINK, true) => reply.dump(new, network.describe(Query::Links)?),
        (GET_LINK, false) => reply.one(new, named_link(network, request)?.1),
        (GET_ADDRESS, true) => reply.dump(new, in_family(Query::Addresses)?),
        (GET_ROUTE, true) => reply.dump(new, in_family(Query::Routes)?),
        (GET_ROUTE, false) => reply.one(new, find_route(network, family, request)?),
        (GET_RULE, true) => reply.dump(new, rules().filter(is_wanted)),
        // No interface leads to another namespace, so none is ever given an id.
        (GET_NAMESPACE_ID, false) => reply.one(new, Body::new(0_u32).with(NETNSA_NSID, &-1_i32)),
        (NEW_LINK | SET_LINK, _) => set_link(task, network, request)?,
        (NEW_ADDRESS | DELETE_ADDRESS, _) => change_address(task, network, request)?,
        (NEW_ROUTE | DELETE_ROUTE, _) => change_route(task, network, request)?,
        // No neighbours, queues or the like are shown.
        (_, true) => reply.dump(new, []),
        _ => return Err(Errno::EOPNOTSUPP),
    }
    Ok(())
}

fn named_link(network: &NetworkNamespace, request: Request) -> Result<(Interface, Body)> {
    let name = attribute::<LinkMessage>(request.body, IFLA_IFNAME as u16).map(text);
    match (decode::<LinkMessage>(request.body)?.index as i32, name) {
        (index @ 1.., _) => network.find_link(|it| it.index == index as u32),
        (_, Some(name)) => network.find_link(|it| it.name == name),
        _ => Err(Errno::EINVAL),
    }
}

fn set_link(task: &CurrentTask, network: &NetworkNamespace, request: Request) -> Result<()> {
    let LinkMessage { flags, change, .. } = decode(request.body)?;
    let creates = request.header.kind == NEW_LINK && request.has(NLM_F_CREATE);
    let interface = match named_link(network, request) {
        // There is no driver for any other kind of interface.
        Err(_) if creates => return Err(Errno::EOPNOTSUPP),
        // `ip` asks for no link at all, to learn from the error whether links can be made.
        Err(Errno::EINVAL) if request.header.kind == NEW_LINK => return Err(Errno::ENODEV),
        Ok(_) if creates && request.has(NLM_F_EXCL) => return Err(Errno::EEXIST),
        found => found?.0,
    };
    let mask = if change == 0 && flags != 0 { u32::MAX } else { change };
    let mut change = LinkChange { flags, mask, ..LinkChange::default() };
    for (kind, value) in attributes::<LinkMessage>(request.body) {
        match kind {
            _ if kind == IFLA_MTU as u16 => change.mtu = Some(decode(value)?),
            _ if kind == IFLA_TXQLEN as u16 => change.queue_len = Some(decode(value)?),
            _ if kind == IFLA_IFNAME as u16 && text(value) == interface.name => {}
            _ => return Err(Errno::EOPNOTSUPP),
        }
    }
    network.change_link(task, &interface, change)
}

/// Fails unless `index` is that of the loopback interface, which is the only one that can change.
fn check_is_loopback(network: &NetworkNamespace, index: u32) -> Result<()> {
    network.interface(index)?;
    if index == LOOPBACK_INDEX { Ok(()) } else { Err(Errno::EOPNOTSUPP) }
}

fn change_address(task: &CurrentTask, network: &NetworkNamespace, request: Request) -> Result<()> {
    let AddressMessage { family, prefix_len, scope, index, .. } = decode(request.body)?;
    let get = |kind| attribute::<AddressMessage>(request.body, kind as u16);
    let ip = Prefix::address_in(family, get(IFA_LOCAL).or(get(IFA_ADDRESS)).unwrap_or_default())?;
    let mut new = LocalAddress::usual(Prefix::checked(ip, prefix_len)?);
    check_is_loopback(network, index)?;
    if request.header.kind == DELETE_ADDRESS {
        // The length counts only together with `IFA_ADDRESS`.
        let is_exact = get(IFA_ADDRESS).is_some() || ip.is_ipv6();
        let is_wanted =
            |it: &LocalAddress| it.prefix.0 == ip && (!is_exact || it.prefix.1 == prefix_len);
        return network.change_loopback(task, |it| it.remove_address(is_wanted));
    }
    let label = get(IFA_LABEL).map(text);
    match ip {
        _ if ip.is_multicast() || ip.is_unspecified() => return Err(Errno::EADDRNOTAVAIL),
        _ if label.as_ref().is_some_and(|it| it.len() >= NAME_LEN) => return Err(Errno::ERANGE),
        IpAddr::V4(_) => (new.scope, new.label) = (scope, label.unwrap_or(new.label)),
        IpAddr::V6(_) if !network.allows_ipv6() => return Err(Errno::EACCES),
        IpAddr::V6(_) => {}
    }
    network.change_loopback(task, |it| match it.add_address(new) {
        Err(Errno::EEXIST) if request.replaces() => Ok(()),
        outcome => outcome,
    })
}

fn change_route(task: &CurrentTask, network: &NetworkNamespace, request: Request) -> Result<()> {
    let RouteMessage { family, target_len, table, protocol, scope, kind, .. } =
        decode(request.body)?;
    let get = |kind| attribute::<RouteMessage>(request.body, kind as u16);
    let number = |kind| get(kind).map(decode::<u32>).transpose();
    let target = Prefix::address_in(family, get(RTA_DST).unwrap_or(&[0; 16]))?;
    let target = Prefix::checked(target, target_len)?;
    if target.0.is_ipv4() && target != target.network() {
        return Err(Errno::EINVAL);
    }
    let table = match number(RTA_TABLE)?.unwrap_or(table.into()) {
        0 => RT_TABLE_MAIN as u8,
        table if table == RT_TABLE_MAIN as u32 || table == RT_TABLE_LOCAL as u32 => table as u8,
        _ => return Err(Errno::EOPNOTSUPP),
    };
    let (target, metric) = (target.network(), number(RTA_PRIORITY)?);
    if request.header.kind == DELETE_ROUTE {
        let is_wanted = |it: &RouteEntry| {
            (it.target, it.table) == (target, table) && metric.is_none_or(|own| own == it.metric)
        };
        return network.change_loopback(task, |it| it.remove_route(is_wanted));
    }
    let source = get(RTA_PREFSRC).map(|it| Prefix::address_in(family, it)).transpose()?;
    let metric = metric.unwrap_or(if target.0.is_ipv4() { 0 } else { 1024 });
    let new = RouteEntry { target, kind, table, protocol, scope, metric, source };
    match kind {
        // No gateway is next to loopback.
        _ if get(RTA_GATEWAY).is_some() => return Err(Errno::ENETUNREACH),
        _ if source.is_some_and(|it| !network.is_local(it)) => return Err(Errno::EINVAL),
        RouteEntry::UNICAST | RouteEntry::LOCAL => {
            check_is_loopback(network, number(RTA_OIF)?.unwrap_or(0))?;
        }
        RouteEntry::BLACKHOLE..=RouteEntry::PROHIBIT => {}
        _ => return Err(Errno::EOPNOTSUPP),
    }
    network.change_loopback(task, |it| it.add_route(new, request.replaces()))
}

fn find_route(network: &NetworkNamespace, family: u8, request: Request) -> Result<Body> {
    let target = attribute::<RouteMessage>(request.body, RTA_DST as u16).unwrap_or(&[0; 16]);
    let found = network.describe(Query::RouteTo(Prefix::address_in(family, target)?))?.pop();
    found.ok_or(Errno::ENETUNREACH)
}

/// The rules that Linux starts with, which give the order of the tables. They cannot be changed.
fn rules() -> impl Iterator<Item = Body> {
    let tables = [(0u32, RT_TABLE_LOCAL), (32766, RT_TABLE_MAIN), (32767, RT_TABLE_DEFAULT)];
    let rules_of = move |(family, count)| {
        tables.into_iter().take(count).map(move |(priority, table)| {
            // A rule's header is laid out as a route's, with the action in place of the kind.
            let (family, table) = (family as u8, table as u8);
            Body::new(RouteMessage { family, table, kind: FR_ACT_TO_TBL, ..Default::default() })
                .with(FRA_TABLE, &u32::from(table))
                .with(FRA_SUPPRESS_PREFIXLEN, &u32::MAX)
                .with(FRA_PROTOCOL, &(RTPROT_KERNEL as u8))
                .with_some(FRA_PRIORITY, Some(priority).filter(|&it| it != 0))
        })
    };
    [(net::AF_INET, 3), (net::AF_INET6, 2)].into_iter().flat_map(rules_of)
}
