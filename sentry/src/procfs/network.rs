//! `/proc/net`, `/proc/sys/net` and `/sys/class/net`: proc_net(5).

use std::net::{IpAddr, SocketAddr};

use ravelin_abi::netlink::LinkFlags;
use ravelin_abi::socket::TcpState;
use ravelin_abi::{Result, net};

use super::entry::Entry;
use super::text::Text;
use crate::Kernel;
use crate::net::{Interface, LOOPBACK, Prefix, Summary, Traffic};

pub const NET: Entry = Entry::folder(
    "net",
    &[
        Entry::fixed("arp", ARP_HEADING),
        Entry::global("dev", devices),
        Entry::global("if_inet6", addresses6),
        Entry::global("ipv6_route", routes6),
        Entry::global("raw", |_, out| heading(out, net::AF_INET, false)),
        Entry::global("raw6", |_, out| heading(out, net::AF_INET6, false)),
        Entry::global("route", routes),
        Entry::global("snmp", connections),
        Entry::global("sockstat", totals),
        Entry::global("sockstat6", totals6),
        Entry::global("tcp", |kernel, out| internet(kernel, out, net::AF_INET, true)),
        Entry::global("tcp6", |kernel, out| internet(kernel, out, net::AF_INET6, true)),
        Entry::global("udp", |kernel, out| internet(kernel, out, net::AF_INET, false)),
        Entry::global("udp6", |kernel, out| internet(kernel, out, net::AF_INET6, false)),
        Entry::global("unix", unix),
    ],
);

const ARP_HEADING: &str =
    "IP address       HW type     Flags       HW address            Mask     Device\n";

/// The folder of an interface in `/sys/class/net`.
macro_rules! interface_folder {
    ($name:literal, $it:expr) => {
        Entry::folder(
            $name,
            &[
                Entry::number("addr_len", 6),
                Entry::fixed("address", "00:00:00:00:00:00\n"),
                Entry::number("carrier", 1),
                Entry::global("flags", |_, out| flags(&$it, out)),
                Entry::number("ifindex", $it.index as u64),
                Entry::number("iflink", $it.index as u64),
                Entry::number("mtu", $it.mtu as u64),
                Entry::fixed("operstate", "unknown\n"),
                Entry::folder(
                    "statistics",
                    &[
                        Entry::global("rx_bytes", |it, out| count(it, &$it, out, |it| it.bytes)),
                        Entry::global("rx_packets", |it, out| {
                            count(it, &$it, out, |it| it.packets)
                        }),
                        Entry::global("tx_bytes", |it, out| count(it, &$it, out, |it| it.bytes)),
                        Entry::global("tx_packets", |it, out| {
                            count(it, &$it, out, |it| it.packets)
                        }),
                    ],
                ),
                Entry::number("tx_queue_len", Interface::QUEUE_LEN as u64),
                Entry::number("type", $it.hardware as u64),
            ],
        )
    };
}

pub const CLASS: Entry = Entry::folder("net", &[interface_folder!("lo", LOOPBACK)]);

/// Without those that tell whether it works.
fn flags(interface: &Interface, out: &mut Text) -> Result<()> {
    writeln!(out, "{:#x}", interface.flags - LinkFlags::RUNNING - LinkFlags::LOWER_UP);
    Ok(())
}

fn count(kernel: &Kernel, of: &Interface, out: &mut Text, part: fn(Traffic) -> u64) -> Result<()> {
    writeln!(out, "{}", part(kernel.network().traffic(of)));
    Ok(())
}

fn devices(kernel: &Kernel, out: &mut Text) -> Result<()> {
    writeln!(out, "Inter-|   Receive{:48}|  Transmit", "");
    write!(out, " face |bytes    packets errs drop fifo frame compressed multicast");
    writeln!(out, "|bytes    packets errs drop fifo colls carrier compressed");
    for interface in kernel.network().interfaces() {
        let (name, Traffic { bytes, packets }) =
            (interface.name, kernel.network().traffic(interface));
        write!(out, "{name:>6}: {bytes:7} {packets:7}    0    0    0     0          0         0 ");
        writeln!(out, "{bytes:8} {packets:7}    0    0    0     0       0          0");
    }
    Ok(())
}

/// Each IPv6 address, with its interface and its spelling in hexadecimal.
fn each_address6(kernel: &Kernel, mut each: impl FnMut(&Interface, String, u8)) -> Result<()> {
    for interface in kernel.network().interfaces() {
        for &Prefix(address, len) in interface.addresses {
            if let IpAddr::V6(address) = address {
                each(interface, format!("{:032x}", address.to_bits()), len);
            }
        }
    }
    Ok(())
}

fn addresses6(kernel: &Kernel, out: &mut Text) -> Result<()> {
    each_address6(kernel, |on, address, len| {
        let scope = if on.is_loopback() { 0x10 } else { 0 };
        writeln!(out, "{address} {:02x} {len:02x} {scope:02x} 80 {:>8}", on.index, on.name);
    })
}

fn routes6(kernel: &Kernel, out: &mut Text) -> Result<()> {
    each_address6(kernel, |on, address, len| {
        write!(out, "{address} {len:02x} {0:032x} 00 {0:032x} ", 0);
        writeln!(out, "00000000 00000001 00000000 80200001 {:>8}", on.name);
    })
}

/// The main table, in which loopback has no entry.
fn routes(_: &Kernel, out: &mut Text) -> Result<()> {
    let heading =
        "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT";
    writeln!(out, "{heading:127}");
    Ok(())
}

fn totals(kernel: &Kernel, out: &mut Text) -> Result<()> {
    let all = kernel.network().survey(net::AF_INET);
    let count = |is_tcp| listed(&all, is_tcp).count();
    let allocated = all.iter().filter(|it| it.kind.is_tcp()).count();
    writeln!(out, "sockets: used {}", kernel.network().socket_count());
    writeln!(out, "TCP: inuse {} orphan 0 tw 0 alloc {allocated} mem 0", count(true));
    writeln!(out, "UDP: inuse {} mem 0", count(false));
    writeln!(out, "UDPLITE: inuse 0\nRAW: inuse 0\nFRAG: inuse 0 memory 0");
    Ok(())
}

fn totals6(kernel: &Kernel, out: &mut Text) -> Result<()> {
    let all = kernel.network().survey(net::AF_INET6);
    let [tcp, udp] = [true, false].map(|is_tcp| listed(&all, is_tcp).count());
    writeln!(out, "TCP6: inuse {tcp}\nUDP6: inuse {udp}");
    writeln!(out, "UDPLITE6: inuse 0\nRAW6: inuse 0\nFRAG6: inuse 0 memory 0");
    Ok(())
}

/// Only what is counted here. The file names its own columns.
fn connections(kernel: &Kernel, out: &mut Text) -> Result<()> {
    let all = [net::AF_INET, net::AF_INET6].map(|family| kernel.network().survey(family));
    let is_open = |it: &&Summary| matches!(it.state, TcpState::Established | TcpState::CloseWait);
    let count = all.iter().flatten().filter(|it| it.kind.is_tcp()).filter(is_open).count();
    writeln!(out, "Ip: Forwarding DefaultTTL\nIp: 2 64\nTcp: MaxConn CurrEstab\nTcp: -1 {count}");
    Ok(())
}

fn listed(all: &[Summary], is_tcp: bool) -> impl Iterator<Item = (&Summary, [SocketAddr; 2])> {
    let wanted = all.iter().filter(move |it| it.kind.is_tcp() == is_tcp && !it.is_idle());
    wanted.filter_map(|it| Some((it, it.ends()?)))
}

fn heading(out: &mut Text, family: u32, is_tcp: bool) -> Result<()> {
    match family {
        net::AF_INET => write!(out, "  sl  local_address rem_address   "),
        _ => write!(out, "  sl  {:38}{:38}", "local_address", "remote_address"),
    }
    write!(out, "st tx_queue rx_queue tr tm->when retrnsmt   uid  timeout inode");
    writeln!(out, "{}", if is_tcp { "" } else { " ref pointer drops" });
    Ok(())
}

fn internet(kernel: &Kernel, out: &mut Text, family: u32, is_tcp: bool) -> Result<()> {
    heading(out, family, is_tcp)?;
    for (index, (it, ends)) in listed(&kernel.network().survey(family), is_tcp).enumerate() {
        write!(out, "{index:4}:");
        for end in ends {
            write!(out, " ");
            // An address is shown as words in the machine's byte order.
            for &word in Prefix::host(end.ip()).octets().as_chunks().0 {
                write!(out, "{:08X}", u32::from_ne_bytes(word));
            }
            write!(out, ":{:04X}", end.port());
        }
        write!(out, " {:02X} 00000000:{:08X} 00:00000000 00000000 ", it.state as u8, it.queues[0]);
        write!(out, "{:5}        0 {} 1 {:016x} ", it.owner.0, it.inode, 0);
        writeln!(out, "{}", if is_tcp { "100 0 0 10 0" } else { "0" });
    }
    Ok(())
}

fn unix(kernel: &Kernel, out: &mut Text) -> Result<()> {
    writeln!(out, "Num       RefCount Protocol Flags    Type St Inode Path");
    for it in kernel.network().survey(net::AF_UNIX) {
        let flags = u32::from(it.state == TcpState::Listening) << 16;
        let state = if it.state == TcpState::Established { 3 } else { 1 };
        write!(out, "{:016x}: 00000002 00000000 {flags:08X} ", 0);
        write!(out, "{:04X} {state:02X} {:5}", it.kind.style as u32, it.inode);
        let name = match it.name() {
            [path @ .., 0] if path.first().is_some_and(|&first| first != 0) => path,
            name => name,
        };
        out.push(if name.is_empty() { b"" } else { b" " });
        out.push_line(&name.split(|&byte| byte == 0).collect::<Vec<_>>().join(&b'@'));
    }
    Ok(())
}
