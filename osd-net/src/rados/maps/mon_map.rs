//! Decodes the monitors' addresses out of Ceph's `MonMap`.

use bytes::Bytes;
use osd_net_msgr::wire::codec::{AddrVec, Decode, Decoder};

use super::skip::{ANY_VERSION, Skipped};
use crate::rados::Uuid;
use crate::{DecodeError, EntityAddr};

/// The monitors' msgr2 addresses, out of Ceph's `MonMap`.
#[derive(Clone, Debug, Default)]
pub(crate) struct MonMap {
    pub(crate) fsid: Uuid,
    pub(crate) addrs: Vec<EntityAddr>,
}

/// The addresses out of a `mon_info_t`.
struct MonInfo(AddrVec);

impl Decode for MonInfo {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (_, mut info) = input.versioned("a monitor", ANY_VERSION)?;
        let (_name, addrs): (Bytes, _) = info.get()?;
        Ok(Self(addrs))
    }
}

impl Decode for MonMap {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (_, mut map) = input.versioned("the monitor map", ANY_VERSION)?;
        let ((fsid, _epoch_and_times), _features): ((_, [u8; 20]), (Skipped, Skipped)) =
            map.get()?;
        let monitors: Vec<(Bytes, MonInfo)> = map.get()?;
        Ok(Self { fsid, addrs: monitors.iter().flat_map(|(_, info)| info.0.msgr2()).collect() })
    }
}
