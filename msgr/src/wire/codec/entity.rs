//! The encodings of `entity_name_t`, `entity_addr_t` and `entity_addrvec_t`.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use super::{Decode, DecodeError, Decoder, Encode, Encoder};
use crate::{EntityAddr, EntityName, EntityType};

impl Encode for EntityName {
    fn encode(&self, out: &mut Encoder) {
        out.put(self.kind().code()).put(self.id());
    }
}

impl Decode for EntityName {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        Ok(Self::new(EntityType::from_code(input.get()?), input.get()?))
    }
}

const ADDR_MARKER: u8 = 1;
const ADDRVEC_MARKER: u8 = 2;
const ADDR_MSGR1: u32 = 1;
const ADDR_MSGR2: u32 = 2;
/// Ceph gives this type to the address of a peer that does not listen.
const ADDR_ANY: u32 = 3;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

/// An `entity_addr_t` of any type. Ceph compares all its fields, so none is dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AnyAddr {
    kind: u32,
    nonce: u32,
    /// This is `None` in a blank address.
    socket: Option<SocketAddr>,
}

impl AnyAddr {
    /// Returns the address without its type, unless it is blank.
    pub fn untyped(self) -> Option<EntityAddr> {
        Some(EntityAddr::new(without_scope(self.socket?), self.nonce))
    }

    /// Returns the address, unless it is blank or is for msgr1.
    pub fn to_msgr2(self) -> Option<EntityAddr> {
        self.untyped().filter(|_| matches!(self.kind, ADDR_MSGR2 | ADDR_ANY))
    }
}

/// An IPv6 scope names an interface of one host, and so means nothing to its peer.
fn without_scope(socket: SocketAddr) -> SocketAddr {
    SocketAddr::new(socket.ip(), socket.port())
}

impl From<EntityAddr> for AnyAddr {
    fn from(addr: EntityAddr) -> Self {
        let kind = if addr.listens() { ADDR_MSGR2 } else { ADDR_ANY };
        Self { kind, nonce: addr.nonce(), socket: Some(without_scope(addr.socket())) }
    }
}

impl Encode for AnyAddr {
    fn encode(&self, out: &mut Encoder) {
        out.put(ADDR_MARKER).versioned(1, 1, |out| {
            out.put(self.kind).put(self.nonce);
            match self.socket {
                None => out.put(0u32),
                Some(SocketAddr::V4(v4)) => {
                    out.put(16u32).put(AF_INET).put(v4.port().to_be_bytes());
                    out.put(v4.ip().octets()).put(0u64)
                }
                Some(SocketAddr::V6(v6)) => {
                    out.put(28u32).put(AF_INET6).put(v6.port().to_be_bytes());
                    out.put(v6.flowinfo()).put(v6.ip().octets()).put(v6.scope_id())
                }
            };
        });
    }
}

impl Decode for AnyAddr {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        if input.get::<u8>()? != ADDR_MARKER {
            return Err(DecodeError::Invalid("an address is in the encoding of msgr1"));
        }
        let (_, mut body) = input.versioned("an address", 1)?;
        let (kind, nonce) = body.get()?;
        let mut sockaddr = body.nested()?;
        if sockaddr.remaining() == 0 {
            return Ok(Self { kind, nonce, socket: None });
        }
        let (family, port) = (sockaddr.get()?, u16::from_be_bytes(sockaddr.get()?));
        let socket = match family {
            AF_INET => Some((Ipv4Addr::from(sockaddr.get::<[u8; 4]>()?), port).into()),
            AF_INET6 => {
                let (flow, (ip, scope)): (_, ([u8; 16], _)) = sockaddr.get()?;
                Some(SocketAddrV6::new(Ipv6Addr::from(ip), port, flow, scope).into())
            }
            _ => None,
        };
        Ok(Self { kind, nonce, socket })
    }
}

impl Encode for EntityAddr {
    fn encode(&self, out: &mut Encoder) {
        out.put(AnyAddr::from(*self));
    }
}

/// Ceph's `entity_addrvec_t`: all addresses of one messenger, those for msgr1 included. Ceph
/// identifies a process by the whole list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddrVec(Vec<AnyAddr>);

impl AddrVec {
    /// Returns the addresses that msgr2 can use.
    pub fn msgr2(&self) -> impl Iterator<Item = EntityAddr> {
        self.0.iter().filter_map(|addr| addr.to_msgr2())
    }

    /// Returns the msgr2 address in the family of `ours`, or else the first one.
    pub fn msgr2_towards(&self, ours: SocketAddr) -> Option<EntityAddr> {
        let same_family = self.msgr2().find(|addr| addr.socket().is_ipv4() == ours.is_ipv4());
        same_family.or_else(|| self.msgr2().next())
    }

    /// Returns the msgr1 addresses.
    pub fn msgr1(&self) -> impl Iterator<Item = EntityAddr> {
        self.0.iter().filter(|addr| addr.kind == ADDR_MSGR1).filter_map(|addr| addr.untyped())
    }

    pub(crate) fn push_msgr2(&mut self, addr: EntityAddr) {
        self.0.push(addr.into());
    }

    /// Returns the same addresses with `step` added to each nonce.
    pub(crate) fn with_nonces_raised(&self, step: u32) -> Self {
        Self(
            self.0.iter().map(|it| AnyAddr { nonce: it.nonce.wrapping_add(step), ..*it }).collect(),
        )
    }

    /// Adds an address for msgr1.
    pub fn push_msgr1(&mut self, addr: EntityAddr) {
        self.0.push(AnyAddr { kind: ADDR_MSGR1, ..addr.into() });
    }
}

/// The list is shown as Ceph shows it, such as `[v2:192.0.2.1:6800/7,v1:192.0.2.1:6801/7]`.
impl fmt::Display for AddrVec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.0.iter().filter_map(|addr| {
            let version = if addr.kind == ADDR_MSGR1 { 1 } else { 2 };
            Some(format!("v{version}:{}/{}", addr.socket?, addr.nonce))
        });
        write!(f, "[{}]", shown.collect::<Vec<_>>().join(","))
    }
}

impl From<EntityAddr> for AddrVec {
    fn from(addr: EntityAddr) -> Self {
        Self(vec![addr.into()])
    }
}

impl Encode for AddrVec {
    fn encode(&self, out: &mut Encoder) {
        out.put(ADDRVEC_MARKER).put(&self.0);
    }
}

impl Decode for AddrVec {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        if input.get::<u8>()? != ADDRVEC_MARKER {
            return Err(DecodeError::Invalid("an address list is in the encoding of msgr1"));
        }
        input.get().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_of_both_families_survive_encoding() {
        let addrs = ["v2:192.0.2.1:6800/9", "v2:[2001:db8::1]:6800", "192.0.2.1:0/5"];
        let addrs = addrs.map(|text| text.parse::<EntityAddr>().unwrap());
        let bytes = Encoder::default().put(AddrVec(addrs.map(AnyAddr::from).into())).finish();
        let list: AddrVec = Decoder::new(&bytes).get().unwrap();
        assert_eq!(list.msgr2().collect::<Vec<_>>(), addrs);
    }

    #[test]
    fn addresses_that_msgr2_cannot_use_are_kept() {
        let msgr1 = AnyAddr { kind: 1, nonce: 7, socket: "[fe80::1%3]:6801".parse().ok() };
        let list = AddrVec(vec![msgr1, AnyAddr::default()]);
        let bytes = Encoder::default().put(&list).finish();
        assert_eq!(list.msgr2().count(), 0);
        assert_eq!(Decoder::new(&bytes).get(), Ok(list));
    }
}
