//! `sockaddr_in` and `sockaddr_in6`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ravelin_abi::socket::{Inet4Address, Inet6Address};
use ravelin_abi::{Errno, Result, net};
use zerocopy::IntoBytes;

use crate::net::Address;
use crate::net::options::decode;

/// The first `sockaddr_in6` had no scope, and is still taken.
const SHORT_INET6_LEN: usize = 24;

pub fn family_of(address: &[u8]) -> Result<u32> {
    decode::<u16>(address).map(u32::from)
}

/// Decodes an address that must be of `family`.
pub fn parse(family: u32, address: &[u8]) -> Result<SocketAddr> {
    let (ip, port) = if family == net::AF_INET {
        let Inet4Address { address, port, .. } = decode(address)?;
        (IpAddr::from(address), port)
    } else {
        let short = address.get(..SHORT_INET6_LEN).ok_or(Errno::EINVAL)?;
        let Inet6Address { address, port, .. } = decode(&[short, &[0; 4]].concat())?;
        (Ipv6Addr::from(address).to_canonical(), port)
    };
    if family_of(address)? != family {
        return Err(Errno::EAFNOSUPPORT);
    }
    Ok(SocketAddr::new(ip, u16::from_be_bytes(port)))
}

/// Decodes a `sockaddr_in` whose family old programs have left as `AF_UNSPEC`.
pub fn parse_unspecified(address: &[u8]) -> Option<SocketAddr> {
    let Inet4Address { family, address, port, .. } = decode(address).ok()?;
    (u32::from(family) == net::AF_UNSPEC).then(|| (address, u16::from_be_bytes(port)).into())
}

/// Encodes an address for a socket of `family`.
pub fn encode(family: u32, address: SocketAddr) -> Address {
    let (is_v4, family, port) =
        (family == net::AF_INET, family as u16, address.port().to_be_bytes());
    let address = match address.ip() {
        IpAddr::V4(ip) if is_v4 => {
            let address = Inet4Address { family, port, address: ip.octets(), padding: [0; 8] };
            return address.as_bytes().into();
        }
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    Inet6Address { family, port, flow: 0, address, scope: 0 }.as_bytes().into()
}

pub fn unspecified(family: u32) -> SocketAddr {
    match family {
        net::AF_INET => (Ipv4Addr::UNSPECIFIED, 0).into(),
        _ => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

/// The loopback address of the same version as `ip`.
pub fn loopback(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapped_address_is_ipv4_inside_and_mapped_again_outside() {
        let address = "127.0.0.1:80".parse().unwrap();
        let mapped = encode(net::AF_INET6, address);
        assert_eq!(mapped[8..24], Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets());
        assert_eq!(parse(net::AF_INET6, &mapped[..SHORT_INET6_LEN]), Ok(address));
        assert_eq!(parse(net::AF_INET, &mapped), Err(Errno::EAFNOSUPPORT));
        assert_eq!(parse(net::AF_INET6, &encode(net::AF_INET, address)), Err(Errno::EINVAL));
    }
}
