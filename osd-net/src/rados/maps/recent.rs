//! Keeps the latest incremental maps as they arrived, to pass them on to peers that lack them.

use std::collections::VecDeque;

use bytes::Bytes;

/// These are the defaults of Ceph's `osd_map_message_max` and `osd_map_message_max_bytes`.
const MAX_EPOCHS: usize = 40;
const MAX_BYTES: usize = 10 << 20;

/// The monitors mark their encodings with this bit, which no peer has.
const FEATURE_RESERVED: u64 = 1 << 62;

/// The epochs are consecutive, and end with that of the map which holds them.
#[derive(Clone, Debug, Default)]
pub(super) struct RecentIncrementals(VecDeque<Incremental>);

#[derive(Clone, Debug)]
struct Incremental {
    epoch: u32,
    bytes: Bytes,
    /// The features that a peer needs to decode it.
    features: u64,
}

impl RecentIncrementals {
    pub(super) fn push(&mut self, epoch: u32, bytes: &[u8], features: u64) {
        // The copy keeps the whole receive buffer from staying in memory.
        let (bytes, features) = (Bytes::copy_from_slice(bytes), features & !FEATURE_RESERVED);
        self.0.push_back(Incremental { epoch, bytes, features });
        while self.0.len() > MAX_EPOCHS
            || self.0.iter().map(|it| it.bytes.len()).sum::<usize>() > MAX_BYTES
        {
            self.0.pop_front();
        }
    }

    /// Returns every map after `epoch`, if there is one and a peer with these features can decode them.
    pub(super) fn after(&self, epoch: u32, features: u64) -> Option<Vec<(u32, Bytes)>> {
        let start = self.0.iter().position(|it| it.epoch > epoch)?;
        self.0
            .range(start..)
            .map(|it| (it.features & !features == 0).then(|| (it.epoch, it.bytes.clone())))
            .collect()
    }
}
