//! The data segment of a message, which does the job of Ceph's `bufferlist`.

use std::fmt;

use bytes::Bytes;

use super::chunks::{CHUNK, SHARE_FROM, is_permanent};
use super::kept_crc::KeptCrc;

/// A payload under this length is copied when it is sent.
const COPY_BELOW: usize = 512;

/// A payload of at least this length shares its checksum with its clones. For a shorter one, the
/// allocation which that may need would cost more than computing the checksum again.
const SHARE_CRC_FROM: usize = 2 << 10;

/// A message's data: a chain of shared buffers.
///
/// A received payload under 32 KiB can be kept at the cost of its length, and so can a part under
/// that size from [`take_front`](Self::take_front). A larger one shares the messenger's read
/// buffers, and keeps up to a seventh more than its length and 768 KiB alive.
///
/// A payload of 2 KiB or more is checksummed only once, however often it or its clones are sent,
/// unless it is compressed or two workers send it at the same moment. So to send the same data
/// again, clone the payload instead of building a new one from its buffers.
#[derive(Default)]
pub struct Payload {
    // Most payloads are one buffer, which then needs no `Vec`.
    first: Bytes,
    rest: Vec<Bytes>,
    len: usize,
    /// Whether any buffer may be a slice of a chunk that is not permanent.
    shares_chunks: bool,
    /// The checksum of exactly these bytes. Any change must replace it.
    crc: KeptCrc,
}

impl Payload {
    /// Creates an empty payload.
    pub const fn new() -> Self {
        Self {
            first: Bytes::new(),
            rest: Vec::new(),
            len: 0,
            shares_chunks: false,
            crc: KeptCrc::new(),
        }
    }

    /// Returns the length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the payload has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds a buffer at the end.
    pub fn push(&mut self, chunk: Bytes) {
        if chunk.is_empty() {
            return;
        }
        self.len += chunk.len();
        if self.first.is_empty() {
            self.first = chunk;
        } else {
            self.rest.push(chunk);
        }
        self.crc = KeptCrc::new();
    }

    /// Adds another payload at the end.
    pub fn append(&mut self, other: Payload) {
        if self.is_empty() {
            *self = other;
            return;
        }
        self.shares_chunks |= other.shares_chunks;
        self.push(other.first);
        self.extend(other.rest);
    }

    /// Returns the buffers of the chain in order. They may have any length, but none is empty.
    pub fn chunks(&self) -> impl Iterator<Item = &Bytes> {
        std::iter::once(&self.first).filter(|first| !first.is_empty()).chain(&self.rest)
    }

    /// Removes and returns the first `count` bytes, or all of them if there are fewer. This has
    /// nothing to do with a message's front segment.
    pub fn take_front(&mut self, count: usize) -> Payload {
        let mut front = self.split_front(count);
        front.copy_if_short_in_chunks();
        self.copy_if_short_in_chunks();
        front
    }

    /// Returns a copy of the bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut copy = Vec::with_capacity(self.len);
        self.chunks().for_each(|chunk| copy.extend_from_slice(chunk));
        copy
    }

    /// Returns the bytes as one buffer. This copies them only if the chain has several buffers.
    pub fn into_bytes(self) -> Bytes {
        if self.rest.is_empty() { self.first } else { self.to_vec().into() }
    }

    /// Returns the checksum of the data segment, and calls `compute` only if that is not known yet.
    #[inline]
    pub(crate) fn crc_or_init(&self, compute: impl FnOnce() -> u32) -> u32 {
        self.crc.get_or_init(compute)
    }
}

// These methods measure and limit the memory that a payload keeps alive. To unshare a payload is to
// copy it out of the worker's chunks.
impl Payload {
    /// Adds a slice of a worker's chunk.
    pub(crate) fn push_shared(&mut self, slice: Bytes) {
        self.shares_chunks = true;
        self.push(slice);
    }

    /// Removes bytes from the front and returns them. Unlike [`take_front`](Self::take_front), it never copies.
    pub(crate) fn split_front(&mut self, count: usize) -> Payload {
        let mut front = Self { shares_chunks: self.shares_chunks, ..Self::new() };
        if count < self.first.len() {
            self.len -= count;
            front.push(self.first.split_to(count));
            self.crc = KeptCrc::new();
            return front;
        }
        let whole = std::mem::take(self);
        if count >= whole.len {
            return whole;
        }
        self.shares_chunks = whole.shares_chunks;
        for mut chunk in std::iter::once(whole.first).chain(whole.rest) {
            front.push(chunk.split_to(chunk.len().min(count - front.len)));
            self.push(chunk);
        }
        front
    }

    /// Returns an upper bound on the memory that the payload keeps alive. A long payload fills at
    /// least seven eighths of each of its chunks, except at its ends.
    pub(crate) fn footprint(&self) -> usize {
        if !self.shares_chunks || self.is_empty() {
            return self.len;
        }
        let in_long_payload = self.len + self.len / 7 + 3 * CHUNK;
        ((1 + self.rest.len()) * CHUNK).clamp(self.len, in_long_payload)
    }

    /// Copies the bytes if their chunks are more than one and a half times as large as they are.
    pub(crate) fn copy_if_chunks_are_sparse(&mut self) {
        if self.footprint() > self.len + self.len / 2 {
            self.unshare();
        }
    }

    /// Copies a short payload, unless it lies in permanent chunks.
    pub(crate) fn copy_if_short_in_chunks(&mut self) {
        if self.shares_chunks && self.len < SHARE_FROM {
            let must_copy = !self.chunks().all(|chunk| is_permanent(chunk));
            self.shares_chunks = must_copy;
            self.unshare();
        }
    }

    /// Copies a tiny payload, because it may be a slice of a large buffer of the embedder's.
    pub(crate) fn copy_if_tiny(&mut self) {
        if (1..COPY_BELOW).contains(&self.len) {
            *self = self.to_vec().into();
        }
    }

    fn unshare(&mut self) {
        if self.shares_chunks {
            *self = Self { crc: std::mem::take(&mut self.crc), ..self.to_vec().into() };
        }
    }
}

impl Clone for Payload {
    fn clone(&self) -> Self {
        let crc = if self.len < SHARE_CRC_FROM { KeptCrc::new() } else { self.crc.share() };
        Self { first: self.first.clone(), rest: self.rest.clone(), crc, ..*self }
    }
}

impl From<Bytes> for Payload {
    fn from(first: Bytes) -> Self {
        let mut payload = Self::new();
        payload.push(first);
        payload
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        Bytes::from(bytes).into()
    }
}

impl From<String> for Payload {
    fn from(text: String) -> Self {
        Bytes::from(text).into()
    }
}

impl From<&'static str> for Payload {
    fn from(text: &'static str) -> Self {
        Bytes::from(text).into()
    }
}

impl Extend<Bytes> for Payload {
    fn extend<I: IntoIterator<Item = Bytes>>(&mut self, chunks: I) {
        chunks.into_iter().for_each(|chunk| self.push(chunk));
    }
}

impl FromIterator<Bytes> for Payload {
    fn from_iter<I: IntoIterator<Item = Bytes>>(chunks: I) -> Self {
        let mut payload = Self::new();
        payload.extend(chunks);
        payload
    }
}

/// Payloads are equal if their bytes are, however they are cut into buffers.
impl PartialEq for Payload {
    fn eq(&self, other: &Self) -> bool {
        let mut others = other.chunks();
        let mut theirs: &[u8] = &[];
        self.len == other.len
            && self.chunks().all(|chunk| {
                let mut ours = &chunk[..];
                while !ours.is_empty() {
                    if theirs.is_empty() {
                        let Some(next) = others.next() else { return false };
                        theirs = next;
                    }
                    let common = ours.len().min(theirs.len());
                    if ours[..common] != theirs[..common] {
                        return false;
                    }
                    (ours, theirs) = (&ours[common..], &theirs[common..]);
                }
                true
            })
    }
}

impl Eq for Payload {}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} bytes)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(parts: &[&'static str]) -> Payload {
        parts.iter().copied().map(Bytes::from).collect()
    }

    #[test]
    fn equality_ignores_where_the_buffers_are_cut() {
        assert_eq!(chain(&["ab", "", "cde"]), chain(&["a", "bcd", "e"]));
        assert_ne!(chain(&["ab", "cde"]), chain(&["a", "bcd", "f"]));
        assert_ne!(chain(&["ab"]), chain(&["ab", "c"]));
    }

    #[test]
    fn a_small_part_of_a_received_payload_keeps_no_chunk_alive() {
        let chunk = Bytes::from(vec![7; CHUNK]);
        let mut payload = Payload::new();
        payload.push_shared(chunk.slice(..SHARE_FROM + 2));
        let [small, large] = [1, SHARE_FROM].map(|len| payload.take_front(len));
        assert_eq!([&small, &large, &payload].map(Payload::footprint), [1, CHUNK, 1]);
        drop(large);
        assert!(chunk.is_unique());
    }

    #[test]
    fn clones_share_a_checksum_until_they_change() {
        let original = Payload::from(vec![7; 2 * SHARE_CRC_FROM]);
        assert_eq!(original.clone().crc_or_init(|| 1), 1);
        let (mut appended_to_empty, mut whole) = (Payload::new(), original.clone());
        appended_to_empty.append(original.clone());
        for unchanged in [&original, &appended_to_empty, &whole.take_front(usize::MAX)] {
            assert_eq!(unchanged.crc_or_init(|| 2), 1);
        }
        assert_eq!(original.crc_or_init(|| 2), 1);
    }

    #[test]
    fn no_sequence_of_changes_leaves_a_stale_checksum() {
        let sum = |payload: &Payload| {
            payload
                .chunks()
                .flatten()
                .fold(1u32, |sum, byte| sum.wrapping_mul(31) ^ u32::from(*byte))
        };
        let (mut rng, mut payloads) = (fastrand::Rng::with_seed(1), vec![Payload::new(); 4]);
        for step in 0..600 {
            let (one, other, len) =
                (rng.usize(..4), rng.usize(..4), rng.usize(..3 * SHARE_CRC_FROM));
            match rng.u8(..6) {
                0 | 1 => payloads[one].push(vec![step as u8; len].into()),
                2 => payloads[one] = payloads[other].clone(),
                3 => payloads[other] = payloads[one].take_front(len),
                4 => _ = payloads[one].take_front(4 * len),
                _ => {
                    let front = payloads[other].clone().take_front(len);
                    payloads[one].append(front);
                }
            }
            for payload in &payloads {
                assert_eq!(payload.crc_or_init(|| sum(payload)), sum(payload), "step {step}");
            }
        }
    }

    #[test]
    fn take_front_cuts_at_any_offset() {
        for count in 0..8 {
            let mut rest = chain(&["ab", "cde", "f"]);
            let front = rest.take_front(count);
            let (head, tail) = b"abcdef".split_at(count.min(6));
            assert_eq!((&front.to_vec()[..], &rest.to_vec()[..]), (head, tail));
            assert_eq!((front.len(), rest.len()), (head.len(), tail.len()));
        }
    }
}
