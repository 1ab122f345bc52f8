//! Ceph's `uuid_d`.

use std::fmt;
use std::str::FromStr;

use osd_net_msgr::wire::codec::{Decode, Decoder, Encode, Encoder};

use super::error::ClusterError;
use crate::DecodeError;

/// The identity of a cluster (its fsid) or of an OSD. It is parsed and shown as 32 hexadecimal
/// digits with dashes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Uuid([u8; 16]);

impl FromStr for Uuid {
    type Err = ClusterError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.replace('-', "");
        let is_hex = digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        let number = u128::from_str_radix(&digits, 16).ok().filter(|_| is_hex);
        number
            .map(|number| Self(number.to_be_bytes()))
            .ok_or_else(|| ClusterError("expected a UUID, as `uuidgen` prints it".into()))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = format!("{:032x}", u128::from_be_bytes(self.0));
        f.write_str(&[0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-"))
    }
}

#[doc(hidden)]
impl Encode for Uuid {
    fn encode(&self, out: &mut Encoder) {
        out.put(self.0);
    }
}

#[doc(hidden)]
impl Decode for Uuid {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        input.get().map(Self)
    }
}
