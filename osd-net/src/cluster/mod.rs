//! A place in a Ceph cluster: the monitor client, the maps, and an OSD's membership.

mod maps;
mod membership;
pub(crate) mod messages;
mod monitor;
mod watcher;

use std::fmt;
use std::str::FromStr;

use osd_net_msgr::wire::codec::{Decode, Decoder, Encode, Encoder};

pub use self::maps::{OsdAddrs, OsdInfo, OsdMap, Pool};
pub(crate) use self::membership::Membership;
pub(crate) use self::monitor::Feed;
pub use self::monitor::{Monitor, Placement};
use crate::DecodeError;

/// What went wrong with the monitors or the peers, and what to do about it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ClusterError(pub(crate) String);

/// Names a cluster or an OSD.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Uuid([u8; 16]);

impl FromStr for Uuid {
    type Err = ClusterError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.replace('-', "");
        let is_hex = digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        let number = u128::from_str_radix(&digits, 16).ok().filter(|_| is_hex);
        number
            .map(|it| Self(it.to_be_bytes()))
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
