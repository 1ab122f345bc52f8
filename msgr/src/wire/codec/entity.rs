//! The encodings of `entity_name_t`, `entity_addr_t` and `entity_addrvec_t`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use super::{Decode, DecodeError, Decoder, Encode, Encoder};
use crate::{EntityAddr, EntityName, EntityType};

#[doc(hidden)]
impl Encode for EntityName {
    fn encode(&self, out: &mut Encoder) {
        out.put(self.kind().code()).put(self.id());
    }
}

#[doc(hidden)]
impl Decode for EntityName {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        Ok(Self::new(EntityType::from_code(input.get()?), input.get()?))
    }
}

const ADDR_MARKER: u8 = 1;
const ADDRVEC_MARKER: u8 = 2;
const ADDR_MSGR2: u32 = 2;
/// Ceph gives this type to the address of a peer that does not listen.
const ADDR_ANY: u32 = 3;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

#[doc(hidden)]
impl Encode for EntityAddr {
    fn encode(&self, out: &mut Encoder) {
        out.put(ADDR_MARKER).versioned(1, 1, |out| {
            out.put(if self.listens() { ADDR_MSGR2 } else { ADDR_ANY }).put(self.nonce());
            let port = self.socket().port().to_be_bytes();
            match self.socket() {
                SocketAddr::V4(v4) => {
                    out.put(16u32).put(AF_INET).put(port).put(v4.ip().octets()).put(0u64)
                }
                SocketAddr::V6(v6) => {
                    out.put(28u32).put(AF_INET6).put(port).put(0u32).put(v6.ip().octets()).put(0u32)
                }
            };
        });
    }
}

impl Encode for Option<EntityAddr> {
    fn encode(&self, out: &mut Encoder) {
        match self {
            Some(addr) => out.put(addr),
            None => out.put(ADDR_MARKER).versioned(1, 1, |out| _ = out.put([0; 12])),
        };
    }
}

/// `None` stands for an address that msgr2 cannot use: a blank one, or one for msgr1.
impl Decode for Option<EntityAddr> {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        if input.get::<u8>()? != ADDR_MARKER {
            return Err(DecodeError::Invalid("an address is in the encoding of msgr1"));
        }
        let (_, mut body) = input.versioned("an address", 1)?;
        let (kind, nonce): (u32, u32) = body.get()?;
        let mut sockaddr = body.nested()?;
        if sockaddr.remaining() == 0 || !matches!(kind, ADDR_MSGR2 | ADDR_ANY) {
            return Ok(None);
        }
        let (family, port): (u16, [u8; 2]) = sockaddr.get()?;
        let ip = match family {
            AF_INET => Ipv4Addr::from(sockaddr.get::<[u8; 4]>()?).into(),
            AF_INET6 => Ipv6Addr::from(sockaddr.get::<(u32, [u8; 16])>()?.1).into(),
            _ => return Ok(None),
        };
        Ok(Some(EntityAddr::new(SocketAddr::new(ip, u16::from_be_bytes(port)), nonce)))
    }
}

/// Ceph's `entity_addrvec_t`: the addresses of one process. Only those that msgr2 can use are kept.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddrVec(pub Vec<EntityAddr>);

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
        Ok(Self(input.get::<Vec<Option<EntityAddr>>>()?.into_iter().flatten().collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_of_both_families_survive_encoding() {
        let addrs = ["v2:192.0.2.1:6800/9", "v2:[2001:db8::1]:6800", "192.0.2.1:0/5"];
        let list = AddrVec(addrs.iter().map(|text| text.parse().unwrap()).collect());
        let bytes = Encoder::default().put(&list).finish();
        assert_eq!(Decoder::new(&bytes).get(), Ok(list));
    }
}
