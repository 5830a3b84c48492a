//! The network interfaces, their addresses and routes, and the requests of netdevice(7) about them.
//! None of it can be changed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ravelin_abi::ioctl::*;
use ravelin_abi::netlink::{InterfaceList, InterfaceRequest, LinkFlags};
use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, GuestAddr, Result, net};
use ravelin_gofer::net::RESOLVER_IP;
use zerocopy::IntoBytes;

use super::budget::Traffic;
use super::options::{decode, encode};
use super::{Network, inet};
use crate::CurrentTask;

pub struct Interface {
    pub index: u32,
    pub name: &'static str,
    /// One of the `ARPHRD` numbers.
    pub hardware: u16,
    pub flags: LinkFlags,
    pub mtu: u32,
    pub addresses: &'static [Prefix],
}

/// An address, and how many of its bits name its network.
#[derive(Clone, Copy)]
pub struct Prefix(pub IpAddr, pub u8);

pub const LOOPBACK_INDEX: u32 = 1;

pub const LOOPBACK: Interface = Interface {
    index: 1,
    name: "lo",
    hardware: 772,
    flags: Interface::WORKING.union(LinkFlags::LOOPBACK),
    mtu: 65536,
    addresses: &[
        Prefix(IpAddr::V4(Ipv4Addr::LOCALHOST), 8),
        Prefix(IpAddr::V6(Ipv6Addr::LOCALHOST), 128),
    ],
};

/// Under `AI_ADDRCONFIG`, the C library looks up only those versions of IP in which the machine has
/// an address besides the usual one of loopback. So the resolver's is listed, in both spellings.
const LOOPBACK_WITH_RESOLVER: Interface = Interface {
    addresses: &[
        LOOPBACK.addresses[0],
        Prefix(IpAddr::V4(RESOLVER_IP), 32),
        LOOPBACK.addresses[1],
        Prefix(IpAddr::V6(RESOLVER_IP.to_ipv6_mapped()), 128),
    ],
    ..LOOPBACK
};

impl Interface {
    const WORKING: LinkFlags = LinkFlags::UP.union(LinkFlags::RUNNING).union(LinkFlags::LOWER_UP);
    pub const QUEUE_LEN: u32 = 1000;

    pub fn is_loopback(&self) -> bool {
        self.flags.contains(LinkFlags::LOOPBACK)
    }

    /// Checks a request to set the flags in `mask`, which is granted if they are so already.
    pub(super) fn set_flags(&self, flags: u32, mask: u32) -> Result<()> {
        let fixed = LinkFlags::all() - LinkFlags::UP - LinkFlags::NOARP;
        let changed = (flags ^ self.flags.bits()) & mask & !fixed.bits();
        if changed == 0 { Ok(()) } else { Err(Errno::EOPNOTSUPP) }
    }

    fn ipv4(&self) -> Result<Prefix> {
        self.addresses.iter().copied().find(|it| it.0.is_ipv4()).ok_or(Errno::EADDRNOTAVAIL)
    }

    /// An `ifreq` with this name.
    fn answer(&self, value: &[u8]) -> InterfaceRequest {
        let mut answer = InterfaceRequest::default();
        answer.name[..self.name.len()].copy_from_slice(self.name.as_bytes());
        answer.value[..value.len()].copy_from_slice(value);
        answer
    }
}

impl Prefix {
    /// Just this address.
    pub fn host(address: IpAddr) -> Self {
        Self(address, if address.is_ipv4() { 32 } else { 128 })
    }

    pub fn family(self) -> u32 {
        if self.0.is_ipv4() { net::AF_INET } else { net::AF_INET6 }
    }

    pub fn octets(self) -> Vec<u8> {
        match self.0 {
            IpAddr::V4(ip) => ip.octets().into(),
            IpAddr::V6(ip) => ip.octets().into(),
        }
    }

    fn mask(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(!u32::MAX.unbounded_shr(self.1.into()))
    }

    /// The same without the bits of the host. Every IPv6 prefix here is a whole address.
    pub fn network(self) -> Self {
        match self.0 {
            IpAddr::V4(ip) => Self((ip & self.mask()).into(), self.1),
            IpAddr::V6(_) => self,
        }
    }
}

impl Network {
    pub fn interfaces(&self) -> impl Iterator<Item = &'static Interface> {
        [if self.outside.has_resolver() { &LOOPBACK_WITH_RESOLVER } else { &LOOPBACK }].into_iter()
    }

    pub(super) fn interface(&self, index: u32) -> Result<&'static Interface> {
        self.interfaces().find(|it| it.index == index).ok_or(Errno::ENODEV)
    }

    /// `name` ends at its first NUL.
    pub(super) fn interface_named(&self, name: &[u8]) -> Result<&'static Interface> {
        let name = name.split(|&byte| byte == 0).next();
        self.interfaces().find(|it| Some(it.name.as_bytes()) == name).ok_or(Errno::ENODEV)
    }

    /// What an interface has sent, and so received. Only loopback is counted.
    pub fn traffic(&self, interface: &Interface) -> Traffic {
        if interface.is_loopback() { self.budget.loopback.read() } else { Traffic::default() }
    }
}

/// The requests that any socket takes.
pub fn ioctl(task: &CurrentTask, request: u32, arg: GuestAddr) -> Result<()> {
    let network = task.kernel().network();
    if request == SIOCGIFCONF {
        return list(task, arg);
    }
    if !(SIOCGIFNAME..=SIOCSIFMAP).contains(&request) {
        return Err(Errno::ENOTTY);
    }
    let InterfaceRequest { name, value } = task.read(arg.into())?;
    let interface = match request {
        SIOCGIFNAME => network.interface(decode(&value)?)?,
        _ => network.interface_named(&name)?,
    };
    let value = match request {
        SIOCGIFNAME | SIOCGIFINDEX => encode(interface.index),
        SIOCGIFFLAGS => encode(interface.flags.bits() as u16),
        SIOCGIFMTU => encode(interface.mtu),
        SIOCGIFTXQLEN => encode(Interface::QUEUE_LEN),
        SIOCGIFHWADDR => encode(interface.hardware),
        SIOCGIFMETRIC | SIOCGIFMAP => Vec::new(),
        SIOCGIFADDR | SIOCGIFDSTADDR => address(interface.ipv4()?.0),
        SIOCGIFNETMASK => address(interface.ipv4()?.mask().into()),
        SIOCGIFBRDADDR => address(Ipv4Addr::UNSPECIFIED.into()),
        _ => {
            task.credentials().require(Caps::NET_ADMIN)?;
            let flags = decode::<u16>(&value).ok().filter(|_| request == SIOCSIFFLAGS);
            return interface.set_flags(flags.ok_or(Errno::EOPNOTSUPP)?.into(), u16::MAX.into());
        }
    };
    task.write(arg.into(), &interface.answer(&value))
}

/// `SIOCGIFCONF`. Given no buffer, it says how large one must be.
fn list(task: &CurrentTask, arg: GuestAddr) -> Result<()> {
    let InterfaceList { len, entries, .. } = task.read(arg.into())?;
    let interfaces = task.kernel().network().interfaces();
    let mut answers: Vec<_> =
        interfaces.filter_map(|it| Some(it.answer(&address(it.ipv4().ok()?.0)))).collect();
    if !entries.is_null() {
        answers.truncate(len.max(0) as usize / size_of::<InterfaceRequest>());
        task.write_array(entries.into(), &answers)?;
    }
    task.write(arg.into(), &(answers.as_bytes().len() as i32))
}

fn address(ip: IpAddr) -> Vec<u8> {
    inet::address::encode(net::AF_INET, (ip, 0).into()).to_vec()
}
