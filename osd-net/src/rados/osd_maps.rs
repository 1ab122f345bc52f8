//! `MOSDMap`, which carries the OSD maps of some epochs.

use std::collections::BTreeMap;

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decode, Decoder, Encoder};

use super::header::message;
use super::maps::OsdMap;
use crate::rados::Uuid;
use crate::{DecodeError, Message};

pub(crate) const CEPH_MSG_OSD_MAP: u16 = 41;

/// Encodes the `MOSDMap` that brings a peer from `epoch` to `map`. If the peer is further behind than
/// our maps reach, the gap makes it ask the monitors. Returns `None` if no map is at hand that a peer with
/// these features could decode.
pub(crate) fn maps_after(map: &OsdMap, epoch: u32, features: u64) -> Option<Message> {
    let mut out = Encoder::default();
    out.put(map.fsid()).put(map.incrementals_after(epoch, features)?).put(0u32);
    // An OSD may trim its maps up to the first of these epochs, so that is the lowest there is.
    out.put(1u32).put(map.epoch()).put(0u32);
    Some(message(CEPH_MSG_OSD_MAP, (4, 3), &mut out))
}

/// One epoch's map, as the monitors have encoded it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EncodedMap {
    /// The whole map, as `ceph osd getmap` gives it.
    Full(Bytes),
    /// The change since the epoch before.
    Incremental(Bytes),
}

impl OsdMap {
    /// Returns the map that follows this one. To restore a stored map, begin with the default, and apply the latest
    /// full one and each incremental one since.
    ///
    /// # Errors
    /// Fails if the encoding is malformed, or is of another cluster, or does not follow this map.
    pub fn apply(&self, next: &EncodedMap) -> Result<Self, DecodeError> {
        let map = match next {
            EncodedMap::Full(bytes) => Self::decode(bytes)?.with_splits_of(self),
            EncodedMap::Incremental(bytes) => {
                let mut map = self.clone();
                map.apply_incremental(bytes).map(|()| map)?
            }
        };
        if self.epoch() > 0 && map.fsid() != self.fsid() {
            return Err(DecodeError::Invalid(
                "an OSD map is of another cluster than the one before it",
            ));
        } else if map.epoch() <= self.epoch() {
            return Err(DecodeError::Invalid("an OSD map is no newer than the one before it"));
        }
        Ok(map)
    }
}

/// The maps of an `MOSDMap`, by their epochs.
pub(crate) struct EncodedOsdMaps {
    incremental: BTreeMap<u32, Bytes>,
    full: BTreeMap<u32, Bytes>,
    /// The oldest and the newest epoch that the sender has.
    pub(crate) oldest: u32,
    pub(crate) newest: u32,
}

impl Decode for EncodedOsdMaps {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        let (_fsid, (incremental, full)): (Uuid, _) = input.get()?;
        let (oldest, newest) = input.get()?;
        Ok(Self { incremental, full, oldest, newest })
    }
}

impl EncodedOsdMaps {
    /// Returns `None` for any other message, and for a malformed one.
    pub(crate) fn from_peer(message: &Message) -> Option<Self> {
        let maps = (message.kind == CEPH_MSG_OSD_MAP).then(|| Decoder::new(&message.front).get());
        // Only the monitors may make us skip epochs, as a full map would.
        Some(Self { full: BTreeMap::new(), ..maps?.ok()? })
    }

    /// Returns whether [`map_after`](Self::map_after) would apply an incremental map.
    pub(crate) fn has_incremental_after(&self, current: &OsdMap) -> bool {
        self.incremental.contains_key(&current.epoch().wrapping_add(1))
    }

    /// Returns the map that follows `current`, if there is one here. That is the next epoch's,
    /// unless the monitors have trimmed it and send a later map in full.
    pub(crate) fn map_after(
        &self,
        current: &OsdMap,
    ) -> Result<Option<(OsdMap, EncodedMap)>, DecodeError> {
        let Some(next_epoch) = current.epoch().checked_add(1) else { return Ok(None) };
        let encoded =
            match (self.incremental.get(&next_epoch), self.full.range(next_epoch..).next()) {
                (Some(incremental), _) => EncodedMap::Incremental(incremental.clone()),
                (_, Some((_, full))) => EncodedMap::Full(full.clone()),
                _ => return Ok(None),
            };
        Ok(Some((current.apply(&encoded)?, encoded)))
    }
}
