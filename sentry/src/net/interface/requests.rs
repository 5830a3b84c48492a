//! The requests of netdevice(7).

use std::net::{IpAddr, Ipv4Addr};

use ravelin_abi::ioctl::*;
use ravelin_abi::netlink::{InterfaceList, InterfaceRequest};
use ravelin_abi::process::Caps;
use ravelin_abi::{Errno, GuestAddr, Result, net};
use ravelin_gofer::net::RESOLVER_IP;
use zerocopy::IntoBytes;

use super::text;
use crate::CurrentTask;
use crate::net::inet;
use crate::net::options::{decode, encode};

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
    let mut label = text(&name);
    // What follows a colon names one of an interface's addresses.
    let (interface, _) = network.find_link(|it| match request {
        SIOCGIFNAME => decode(&value) == Ok(it.index),
        _ => label.split(':').next() == Some(&it.name),
    })?;
    if request == SIOCGIFNAME {
        label.clone_from(&interface.name);
    }
    let ipv4 = || {
        let found = network.addresses()?.into_iter().find(|it| it.label == label);
        found.ok_or(Errno::EADDRNOTAVAIL)
    };
    let value = match request {
        SIOCGIFNAME | SIOCGIFINDEX => encode(interface.index),
        SIOCGIFFLAGS => encode(interface.flags.bits() as u16),
        SIOCGIFMTU => encode(interface.mtu),
        SIOCGIFTXQLEN => encode(interface.queue_len),
        SIOCGIFHWADDR => [encode(interface.hardware), interface.address].concat(),
        SIOCGIFMETRIC | SIOCGIFMAP => Vec::new(),
        SIOCGIFADDR => address(ipv4()?.prefix.0),
        SIOCGIFDSTADDR => address(ipv4()?.peer),
        SIOCGIFNETMASK => address(ipv4()?.prefix.mask().into()),
        SIOCGIFBRDADDR => address(ipv4()?.broadcast.unwrap_or(Ipv4Addr::UNSPECIFIED.into())),
        _ => {
            task.credentials().require(Caps::NET_ADMIN)?;
            let flags = decode::<u16>(&value).ok().filter(|_| request == SIOCSIFFLAGS);
            return interface.set_flags(flags.ok_or(Errno::EOPNOTSUPP)?.into(), u16::MAX.into());
        }
    };
    task.write(arg.into(), &answer(&label, &value))
}

/// `SIOCGIFCONF`. Given no buffer, it says how large one must be.
fn list(task: &CurrentTask, arg: GuestAddr) -> Result<()> {
    let InterfaceList { len, entries, .. } = task.read(arg.into())?;
    let all = task.kernel().network().addresses()?;
    let listed = all.iter().filter(|it| it.prefix.0.is_ipv4() && it.prefix.0 != RESOLVER_IP);
    let mut answers: Vec<_> = listed.map(|it| answer(&it.label, &address(it.prefix.0))).collect();
    if !entries.is_null() {
        answers.truncate(len.max(0) as usize / size_of::<InterfaceRequest>());
        task.write_array(entries.into(), &answers)?;
    }
    task.write(arg.into(), &(answers.as_bytes().len() as i32))
}

fn address(ip: IpAddr) -> Vec<u8> {
    inet::address::encode(net::AF_INET, (ip, 0).into()).to_vec()
}

/// An `ifreq`, with as much of each part as fits.
fn answer(name: &str, value: &[u8]) -> InterfaceRequest {
    let mut answer = InterfaceRequest::default();
    let last = answer.name.len() - 1;
    answer.name[..last].iter_mut().zip(name.as_bytes()).for_each(|(to, from)| *to = *from);
    answer.value.iter_mut().zip(value).for_each(|(to, from)| *to = *from);
    answer
}
