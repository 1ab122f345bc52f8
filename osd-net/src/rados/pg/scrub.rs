//! What a replica tells its primary about some objects in a scrub.

use std::collections::BTreeMap;

use bytes::Bytes;
use osd_net_msgr::wire::crc32c;

use super::ids::EVersion;
use super::push::StoredObject;
use crate::encoded;
use crate::rados::osd_op::ObjectId;

encoded! {
    /// `ScrubMap`: the objects in one range of a copy.
    pub struct ScrubMap [version 3, compat 2] {
        objects: BTreeMap<ObjectId, ScrubObject>,
        _: (u32, u32) = |_| (0, 0),
        /// The copy's `last_update`.
        valid_through: EVersion,
        incr_since: EVersion,
    }

    /// `ScrubMap::object`. Only a deep scrub has the digests and the omap's figures.
    pub struct ScrubObject [version 10, compat 7] {
        size: u64,
        negative: bool,
        attrs: BTreeMap<Bytes, Bytes>,
        digest: u32,
        digest_present: bool,
        _: (u32, u32) = |_| (0, 0),
        omap_digest: u32,
        omap_digest_present: bool,
        _: bool = |it| it.read_error || it.ec_hash_mismatch || it.ec_size_mismatch,
        stat_error: bool,
        read_error: bool,
        ec_hash_mismatch: bool,
        ec_size_mismatch: bool,
        large_omap_object_found: bool,
        large_omap_object_key_count: u64,
        large_omap_object_value_size: u64,
        object_omap_bytes: u64,
        object_omap_keys: u64,
    }
}

impl StoredObject<'_> {
    /// Returns the CRC-32C of the data as Ceph has it: the seed is `!0`, and the result is not inverted.
    pub fn data_digest(&self) -> u32 {
        crc32c(!0, self.data)
    }

    /// Returns that checksum for the omap. It covers the header, and then each key and value with its length.
    pub fn omap_digest(&self) -> u32 {
        let strings = self.omap.iter().flat_map(|(key, value)| [key, value]);
        strings.fold(crc32c(!0, self.omap_header), |crc, it| {
            crc32c(crc32c(crc, &(it.len() as u32).to_le_bytes()), it)
        })
    }

    /// Returns the object's entry in a [`ScrubMap`].
    pub fn scrub(&self, is_deep: bool) -> ScrubObject {
        let mut entry = ScrubObject {
            size: self.data.len() as u64,
            attrs: self.attrs.clone(),
            ..ScrubObject::default()
        };
        if is_deep {
            (entry.digest, entry.digest_present) = (self.data_digest(), true);
            (entry.omap_digest, entry.omap_digest_present) = (self.omap_digest(), true);
            entry.object_omap_keys = self.omap.len() as u64;
            entry.object_omap_bytes = self.omap.values().map(|value| value.len() as u64).sum();
        }
        entry
    }
}
