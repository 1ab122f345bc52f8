//! The bytes that a [`FrameReader`](super::FrameReader) has been fed and has not parsed yet.

use bytes::{Buf, Bytes, BytesMut};

use crate::perf;
use crate::types::chunks::{self, CHUNK, is_permanent};

/// A peer may claim any length, so memory is reserved in advance only up to this.
const RESERVE_UP_TO: usize = 8 << 10;

/// The stream's unparsed bytes are `gathered`, followed by `fresh`.
#[derive(Default)]
pub(super) struct Input {
    /// Bytes of earlier reads, which were copied together because an item spans reads.
    gathered: BytesMut,
    /// The rest of the latest read.
    fresh: Bytes,
    /// The length of the allocation that `fresh` keeps alive, if it was copied out of its chunk.
    fresh_copy: Option<usize>,
}

impl Input {
    pub(super) fn feed(&mut self, bytes: Bytes) {
        if bytes.is_empty() {
            return;
        }
        self.fresh = if self.fresh.is_empty() {
            bytes
        } else {
            perf::add_copy(self.fresh.len() + bytes.len());
            [&self.fresh[..], &bytes].concat().into()
        };
        self.fresh_copy = None;
    }

    /// Returns the memory that the unparsed bytes keep alive.
    pub(super) fn footprint(&self) -> usize {
        let fresh = self.fresh_copy.unwrap_or(self.fresh.len().max(CHUNK));
        self.gathered.len() + if self.fresh.is_empty() { 0 } else { fresh }
    }

    /// Copies the unparsed bytes out of their chunk, and frees spare capacity.
    pub(super) fn unshare(&mut self) {
        if self.fresh_copy.is_none() {
            perf::add_copy(self.fresh.len());
            self.fresh = Bytes::copy_from_slice(&self.fresh);
            self.fresh_copy = Some(self.fresh.len());
        }
        if self.gathered.is_empty() {
            self.gathered = BytesMut::new();
        }
    }

    /// Returns how many bytes have not been taken.
    pub(super) fn len(&self) -> usize {
        self.gathered.len() + self.fresh.len()
    }

    /// Takes `len` bytes as one buffer, or returns `None` until they have all arrived. Only bytes
    /// that span reads are copied.
    pub(super) fn take(&mut self, len: usize) -> Option<Bytes> {
        if len == 0 {
            return Some(Bytes::new());
        }
        if self.gathered.is_empty() && self.fresh.len() >= len {
            return Some(self.split_fresh(len));
        }
        let part = self.split_fresh(len - self.gathered.len());
        if len <= RESERVE_UP_TO && !part.is_empty() {
            self.gathered.reserve(len - self.gathered.len());
        }
        self.gathered.extend_from_slice(&part);
        perf::add_copy(part.len());
        (self.gathered.len() == len).then(|| self.take_gathered())
    }

    /// Takes `len` bytes, and copies them if they would keep a chunk alive that is not permanent.
    /// Long bytes that span reads have been copied already.
    pub(super) fn take_unshared(&mut self, len: usize) -> Option<Bytes> {
        let is_gathered = !self.gathered.is_empty() && len > RESERVE_UP_TO;
        let bytes = self.take(len)?;
        let must_copy = (1..=CHUNK).contains(&len) && !is_gathered && !is_permanent(&bytes);
        Some(if must_copy { chunks::copy(&bytes) } else { bytes })
    }

    /// A small buffer is kept for reuse, so that a stream of small messages allocates nothing.
    fn take_gathered(&mut self) -> Bytes {
        let is_small = self.gathered.capacity() <= 2 * RESERVE_UP_TO;
        if is_small { self.gathered.split() } else { std::mem::take(&mut self.gathered) }.freeze()
    }

    pub(super) fn take_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        if self.gathered.is_empty() && self.fresh.len() > N {
            let array = self.fresh.first_chunk().copied();
            self.fresh.advance(N);
            return array;
        }
        self.take(N)?.first_chunk().copied()
    }

    /// Takes as many bytes as there are, up to `len`. They may keep a chunk alive.
    pub(super) fn take_up_to(&mut self, len: usize) -> Bytes {
        debug_assert!(len == 0 || self.gathered.is_empty(), "the item before has been taken whole");
        self.split_fresh(len)
    }

    /// Takes up to `len` bytes of `fresh`. Taking the last of them releases the chunk.
    fn split_fresh(&mut self, len: usize) -> Bytes {
        if len >= self.fresh.len() {
            std::mem::take(&mut self.fresh)
        } else {
            self.fresh.split_to(len)
        }
    }
}
