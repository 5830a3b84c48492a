//! IP sockets: any option, control messages and packet, on each kind of socket, over loopback.

use ravelin_abi::fs::{FdFlags, OpenFlags};
use ravelin_abi::net::*;
use ravelin_abi::socket::{MessageFlags, SocketType};
use zerocopy::IntoBytes;

use super::target::Target;
use super::{MEMORY, plant, task};
use crate::net::{self, Ancillary, Kind, Socket};
use crate::vfs::UserBuffers;

/// The input starts with five bytes: which kind of socket, the level and name of an option, and the
/// lengths of its value and of the control messages. Those two follow, and the rest is the packet.
pub const PACKETS: Target = Target { seeds, run };

const KINDS: [(u32, SocketType, u32); 10] = [
    (AF_INET, SocketType::Raw, IPPROTO_RAW as u32),
    (AF_INET, SocketType::Raw, IPPROTO_ICMP as u32),
    (AF_INET, SocketType::Raw, IPPROTO_UDP as u32),
    (AF_INET, SocketType::Datagram, 0),
    (AF_INET, SocketType::Stream, 0),
    (AF_INET6, SocketType::Raw, IPPROTO_RAW as u32),
    (AF_INET6, SocketType::Raw, IPPROTO_ICMPV6),
    (AF_INET6, SocketType::Raw, IPPROTO_UDP as u32),
    (AF_INET6, SocketType::Datagram, 0),
    (AF_INET6, SocketType::Stream, 0),
];

fn run(input: &[u8]) {
    let &[sender, level, name, value_len, control_len, ref rest @ ..] = input else { return };
    let Some((value, rest)) = rest.split_at_checked(value_len.into()) else { return };
    let Some((control, packet)) = rest.split_at_checked(control_len.into()) else { return };
    let (task, sender) = (task(), usize::from(sender) % KINDS.len());
    let files = KINDS.map(|(family, style, protocol)| {
        let file = net::open(task, Kind { family, style, protocol }, OpenFlags::NONBLOCK).unwrap();
        let socket = Socket::of(&file).unwrap();
        let _ = socket.set_option(task, level.into(), name.into(), value);
        let _ = socket.bind(task, &loopback(family));
        file
    });

    let ancillary = Ancillary::read(task, MEMORY.start, plant(control) as u64).unwrap_or_default();
    let buffer = |len| UserBuffers::single(MEMORY.start, len).unwrap();
    let (file, to) = (&files[sender], loopback(KINDS[sender].0));
    let (socket, flags) = (Socket::of(file).unwrap(), MessageFlags::NOSIGNAL);
    let _ = socket.send(task, file, buffer(plant(packet)), &to, ancillary, flags);
    for (file, flags) in files.iter().flat_map(|it| [(it, flags), (it, MessageFlags::ERRQUEUE)]) {
        if let Ok(receipt) = Socket::of(file).unwrap().receive(task, file, buffer(4096), flags) {
            assert!(receipt.len <= 4096);
            let delivered = receipt.ancillary.deliver(task, MEMORY.start, 100, FdFlags::empty());
            assert!(delivered.unwrap().0 <= 100);
        }
    }
}

/// With port 7.
fn loopback(family: u32) -> Vec<u8> {
    match family {
        AF_INET => [&[AF_INET as u8, 0, 0, 7, 127, 0, 0, 1][..], &[0; 8]].concat(),
        _ => [&[AF_INET6 as u8, 0, 0, 7][..], &[0; 19], &[1], &[0; 4]].concat(),
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let input = |sender, (level, name): (u32, u32), control: &[u8], packet: &[u8]| {
        [&[sender, level as u8, name as u8, 4, control.len() as u8, 1, 0, 0, 0], control, packet]
            .concat()
    };
    let hop_limit = |level, kind| [20, 0, level, kind, 9, 0_u32];
    let (udp, echo) = (b"\0\x07\0\x07\0\x0c\0\0data", b"\x08\0\xf7\xff\0\0\0\0");
    let header = b"\x45\0\0\x20\0\0\0\0\x40\x11\0\0\x7f\0\0\x01\x7f\0\0\x01";
    let header6 = [&b"\x60\0\0\0\0\x0c\x11\x40"[..], &[0; 15], &[1], &[0; 15], &[1]].concat();
    vec![
        input(0, (SOL_IP, IP_PKTINFO), &[], &[&header[..], udp].concat()),
        input(1, (SOL_IP, IP_RECVERR), &[], echo),
        input(1, (SOL_IP, IP_RECVERR), &[], &[&b"\x03\x03\0\0\0\0\0\0"[..], header, udp].concat()),
        input(3, (SOL_IP, IP_RECVTTL), hop_limit(SOL_IP, IP_TTL).as_bytes(), b"data"),
        input(5, (SOL_IPV6, IPV6_RECVPKTINFO), &[], &[&header6[..], udp].concat()),
        input(6, (SOL_IPV6, IPV6_RECVERR), &[], b"\x80\0\0\0\0\0\0\0"),
        input(
            8,
            (SOL_IPV6, IPV6_RECVHOPLIMIT),
            hop_limit(SOL_IPV6, IPV6_HOPLIMIT).as_bytes(),
            b"data",
        ),
    ]
}
