//! The IP addressing that starts a request's private data (InfiniBand volume 1, annex A11).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::Error;
use super::layout::{Bits, Bytes, layout};

layout! {
    Fields {
        version: u8 = Bits(0, 0, 8),
        ip_version: u8 = Bits(1, 0, 4),
        source_port: u16 = Bits(2, 0, 16),
        source: [u8; 16] = Bytes(4),
        destination: [u8; 16] = Bytes(20),
    }
}

/// Both ends' IP addresses. The destination port is in the service id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    pub source: SocketAddr,
    pub destination: IpAddr,
}

impl IpHeader {
    pub const SIZE: usize = 36;

    pub fn parse(private_data: &[u8]) -> Result<Self, Error> {
        let fields = Fields::read(private_data.get(..Self::SIZE).ok_or(Error::Truncated)?);
        let address = match (fields.version, fields.ip_version) {
            (0, 4) => |[.., a, b, c, d]: [u8; 16]| IpAddr::from(Ipv4Addr::new(a, b, c, d)),
            (0, 6) => |bytes: [u8; 16]| IpAddr::from(Ipv6Addr::from(bytes)),
            _ => return Err(Error::Version),
        };
        Ok(Self {
            source: SocketAddr::new(address(fields.source), fields.source_port),
            destination: address(fields.destination),
        })
    }

    pub fn emit(&self) -> [u8; Self::SIZE] {
        let padded = |ip| match ip {
            IpAddr::V4(v4) => u128::from(v4.to_bits()).to_be_bytes(),
            IpAddr::V6(v6) => v6.octets(),
        };
        let fields = Fields {
            version: 0,
            ip_version: if self.destination.is_ipv4() { 4 } else { 6 },
            source_port: self.source.port(),
            source: padded(self.source.ip()),
            destination: padded(self.destination),
        };
        let mut bytes = [0; Self::SIZE];
        fields.write(&mut bytes);
        bytes
    }
}
