use bytes::{Buf, Bytes, BytesMut};

use crate::perf::{self, Stat};

/// An unfinished data segment keeps pieces of this length by reference. Shorter ones are copied,
/// or a peer that trickles bytes would hold a whole read buffer with each.
const KEEP_FROM: usize = 8 << 10;

/// The bytes that have arrived: first those gathered from earlier reads, then the latest read.
#[derive(Default)]
pub(super) struct Input {
    gathered: BytesMut,
    fresh: Bytes,
}

impl Input {
    pub fn feed(&mut self, bytes: Bytes) {
        self.fresh =
            if self.fresh.is_empty() { bytes } else { [&self.fresh[..], &bytes].concat().into() };
    }

    /// How many bytes have not been taken.
    pub fn len(&self) -> usize {
        self.gathered.len() + self.fresh.len()
    }

    /// Takes `len` bytes as one buffer. It copies only what spans reads.
    pub fn take(&mut self, len: usize) -> Option<Bytes> {
        if len == 0 {
            return Some(Bytes::new());
        }
        if self.gathered.is_empty() && self.fresh.len() >= len {
            return Some(self.split_fresh(len));
        }
        let part = self.split_fresh(len - self.gathered.len());
        if len <= KEEP_FROM && !part.is_empty() {
            self.gathered.reserve(len - self.gathered.len());
        }
        self.gathered.extend_from_slice(&part);
        perf::add(Stat::CopiedBytes, part.len());
        (self.gathered.len() == len).then(|| self.take_gathered())
    }

    /// A small buffer stays, so that a stream of small messages allocates nothing.
    fn take_gathered(&mut self) -> Bytes {
        let is_small = self.gathered.capacity() <= 2 * KEEP_FROM;
        if is_small { self.gathered.split() } else { std::mem::take(&mut self.gathered) }.freeze()
    }

    pub fn take_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        if self.gathered.is_empty() && self.fresh.len() > N {
            let array = self.fresh.first_chunk().copied();
            self.fresh.advance(N);
            return array;
        }
        self.take(N)?.first_chunk().copied()
    }

    /// Takes the next piece of a segment that still needs `missing` bytes.
    pub fn take_piece(&mut self, missing: usize) -> Option<Bytes> {
        if self.fresh.len() < KEEP_FROM || missing <= KEEP_FROM {
            self.take(missing.min(KEEP_FROM * 8))
        } else if self.gathered.is_empty() {
            Some(self.split_fresh(missing))
        } else {
            Some(self.take_gathered())
        }
    }

    /// Takes up to `len` fresh bytes, and lets go of the read buffer with the last of them.
    fn split_fresh(&mut self, len: usize) -> Bytes {
        if len >= self.fresh.len() {
            std::mem::take(&mut self.fresh)
        } else {
            self.fresh.split_to(len)
        }
    }
}
