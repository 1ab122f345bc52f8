//! What a request demands of its OSD, which the rules read from its flags and its operations' headers.

use super::codes::*;
use super::common::{
    FLAG_BALANCE_READS, FLAG_FULL_FORCE, FLAG_FULL_TRY, FLAG_LOCALIZE_READS, FLAG_READ,
};
use super::encoded_operation::{EncodedOperation, MAX_KEYS, OpHeader};
use super::operation::Operation;
use super::request::OsdOp;
use crate::rados::maps::{OsdMap, Pool};

/// This is `CEPH_OSD_FLAG_RWORDERED`.
const FLAG_ORDERED: u32 = 0x4000;

/// This is `CEPH_OSD_FLAG_IGNORE_OVERLAY`.
const FLAG_IGNORE_OVERLAY: u32 = 0x2_0000;

impl OsdOp {
    #[inline]
    pub(super) fn headers(&self) -> impl Iterator<Item = &OpHeader> {
        self.ops.iter().map(|op| &op.header)
    }

    /// Returns whether an operation reads and whether one writes, as capabilities count that. The
    /// calls of object classes are left out.
    #[inline]
    pub(crate) fn reads_and_writes(&self) -> (bool, bool) {
        let others = || self.headers().filter(|header| header.code != CALL);
        // A watch depends on the watches before it, so it reads too.
        let reads = others().any(|header| header.code & MODE_READ != 0 || header.code == WATCH);
        (reads, others().any(|header| header.may_write() && !header.is_watch_ping()))
    }

    /// Returns the calls of object classes. A malformed one comes as [`Operation::Other`].
    #[inline]
    pub(crate) fn calls(&self) -> impl Iterator<Item = Operation> {
        self.ops.iter().filter(|op| op.header.is_call()).map(Operation::decode)
    }

    /// Returns whether the request may make its object's data longer. Attributes and omaps do not count
    /// towards a full pool, so that rbd and RGW can keep their books while they free it.
    pub(crate) fn writes_data(&self) -> bool {
        self.headers().any(|header| {
            matches!(header.code, WRITE | WRITE_FULL | APPEND | WRITE_SAME) && header.extent().1 > 0
        })
    }

    /// Returns whether the request removes its object, or all of its data.
    pub(crate) fn empties_object(&self) -> bool {
        self.headers().any(|it| it.code == DELETE || (it.code == TRUNCATE && it.extent().0 == 0))
    }

    /// Returns whether the request reads or writes a CephFS file. Only those name a truncation.
    pub(crate) fn is_file_io(&self) -> bool {
        self.headers().any(|header| {
            matches!(header.code, READ | SPARSE_READ | WRITE) && header.arguments[16..] != [0; 12]
        })
    }

    /// Returns whether the client wants an error from a full pool, instead of waiting for room. A client
    /// that keeps no map would never learn that there is room again, so it gets the error.
    pub(crate) fn fails_when_full(&self) -> bool {
        self.flags & FLAG_FULL_TRY != 0 || self.epoch == 0
    }

    /// Returns whether the client wants its write even in a full pool.
    pub(crate) fn ignores_fullness(&self) -> bool {
        self.flags & FLAG_FULL_FORCE != 0
    }

    /// Returns whether the client must hold the request back while its pool is full.
    pub(crate) fn waits_when_full(&self) -> bool {
        (self.is_write() || self.is_ordered())
            && self.flags & (FLAG_FULL_TRY | FLAG_FULL_FORCE) == 0
    }

    /// Returns whether the client must hold the request back for a pause of reads or of writes.
    pub(crate) fn is_paused_in(&self, map: &OsdMap) -> bool {
        map.pauses(self.is_write()) || (self.flags & FLAG_READ != 0 && map.pauses(false))
    }

    /// Returns whether the request goes to its pool's cache tier, if there is one.
    pub(crate) fn follows_overlay(&self) -> bool {
        self.flags & FLAG_IGNORE_OVERLAY == 0 && !self.is_listing()
    }

    /// Returns the hash that places the request in this pool. A listing has that of its cursor.
    pub(crate) fn hash_in(&self, pool: &Pool) -> u32 {
        match (self.rare().locator_hash, self.locator_key()) {
            _ if self.is_listing() => self.hash,
            (hash @ 0.., _) => hash as u32,
            (_, []) => pool.hash_of(&self.namespace, &self.object),
            (_, key) => pool.hash_of(&self.namespace, key),
        }
    }

    /// Returns whether a replica may answer this read.
    pub(crate) fn allows_replica(&self) -> bool {
        self.flags & (FLAG_BALANCE_READS | FLAG_LOCALIZE_READS) != 0
    }

    /// Returns whether this read must stay behind its client's earlier writes, even where they wait.
    pub(crate) fn is_ordered(&self) -> bool {
        self.flags & FLAG_ORDERED != 0
    }

    #[inline]
    pub(crate) fn has_too_many_keys(&self) -> bool {
        self.ops.iter().map(EncodedOperation::key_count).sum::<usize>() > MAX_KEYS
    }

    /// Returns the length of the operations' input.
    pub(crate) fn data_len(&self) -> usize {
        self.ops.iter().map(|op| op.input.len()).sum()
    }
}
