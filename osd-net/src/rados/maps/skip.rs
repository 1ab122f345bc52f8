//! Types that read past the parts of a map which are not kept.

use bytes::Bytes;
use osd_net_msgr::wire::codec::{Decode, Decoder};

use crate::DecodeError;
use crate::rados::interval_set::IntervalSet;

/// Any version of a structure is accepted, because only its leading fields are read, and later
/// versions have always kept those.
pub(super) const ANY_VERSION: u8 = u8::MAX;

/// A versioned structure whose content is skipped.
pub(super) struct Skipped;

impl Decode for Skipped {
    fn decode(input: &mut Decoder<'_>) -> Result<Self, DecodeError> {
        input.versioned("a map", ANY_VERSION).map(|_| Self)
    }
}

/// The erasure code profiles, each a name and its settings.
pub(super) type Profiles = Vec<(Bytes, Vec<(Bytes, Bytes)>)>;

/// The snapshots that an epoch has removed, and those that it has purged, by pool.
pub(super) type SnapshotChanges = (Vec<(i64, IntervalSet)>, Vec<(i64, IntervalSet)>);

/// Enters one of the two parts of a whole or an incremental map, and returns its version too.
/// Versions before `oldest` are from before Ceph 14, and have other address encodings.
pub(super) fn enter_part<'a>(
    map: &mut Decoder<'a>,
    oldest: u8,
) -> Result<(u8, Decoder<'a>), DecodeError> {
    match map.versioned("the OSD map", ANY_VERSION)? {
        (version, _) if version < oldest => {
            Err(DecodeError::Version("the OSD map", version.into()))
        }
        part => Ok(part),
    }
}
