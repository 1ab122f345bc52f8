//! The layout of a frame in crc mode.
//!
//! ```text
//! msgr2.1   preamble | segment 0 | its crc | segments 1-3 | status, their 3 crcs
//! msgr2.0   preamble | segments 0-3 | flags, their 4 crcs
//! ```
//! In msgr2.1 an empty segment 0 has no crc, and a frame of one segment has no epilogue.

use bytes::Bytes;

use super::crc32c;
use crate::{Error, Payload};

/// The length of a preamble.
pub(crate) const PREAMBLE_LEN: usize = 32;

/// The tag of a `MESSAGE` frame. All other frames are control frames.
pub const MESSAGE_TAG: u8 = 17;

/// Each segment asks its receiver for this alignment. The data segment asks for a page.
const ALIGNMENTS: [u16; 4] = [8, 8, 8, 4096];

/// This `late_status` marks a msgr2.1 frame as complete. Only the low four bits count.
pub(super) const STATUS_COMPLETE: u8 = 0x0e;
/// This `late_status` marks a frame that its sender aborted. The receiver skips it.
pub(super) const STATUS_ABORTED: u8 = 0x01;

/// The frame layout that a link uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Revision {
    /// msgr2.0, from before Ceph 14.2.11 and 15.2.5.
    V20,
    /// msgr2.1.
    #[default]
    V21,
}

/// The fixed start of a frame, which gives its tag and the lengths of its segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Preamble {
    /// The frame's type.
    pub tag: u8,
    /// The length of each segment.
    pub lengths: [u32; 4],
    /// Whether the segments are compressed. The lengths are then those after compression.
    pub compressed: bool,
}

impl Preamble {
    /// Returns the total length of the segments.
    pub(crate) fn total_len(&self) -> u64 {
        self.lengths.iter().copied().map(u64::from).sum()
    }

    /// Empty segments at the end do not count, but a frame has at least one segment.
    pub(super) fn segment_count(&self) -> usize {
        self.lengths.iter().rposition(|len| *len != 0).map_or(1, |last| last + 1)
    }

    /// Encodes the preamble, with its checksum.
    pub fn to_bytes(&self) -> [u8; PREAMBLE_LEN] {
        let mut bytes = [0; PREAMBLE_LEN];
        let count = self.segment_count();
        bytes[..2].copy_from_slice(&[self.tag, count as u8]);
        for (n, slot) in bytes[2..].chunks_exact_mut(6).take(count).enumerate() {
            slot[..4].copy_from_slice(&self.lengths[n].to_le_bytes());
            slot[4..].copy_from_slice(&ALIGNMENTS[n].to_le_bytes());
        }
        bytes[26] = self.compressed.into();
        let crc = crc32c(0, &bytes[..28]);
        bytes[28..].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    pub(super) fn parse(bytes: &[u8; PREAMBLE_LEN]) -> Result<Self, Error> {
        if crc32c(0, &bytes[..28]) != le32(bytes, 28) {
            return Err(Error::Corrupt("preamble"));
        }
        let [tag, count, ..] = *bytes;
        let count = usize::from(count);
        let lengths = std::array::from_fn(|n| if n < count { le32(bytes, 2 + 6 * n) } else { 0 });
        let preamble = Self { tag, lengths, compressed: bytes[26] & 1 != 0 };
        if preamble.segment_count() != count {
            return Err(Error::protocol("a frame's segment count does not fit its lengths"));
        }
        Ok(preamble)
    }
}

/// A complete frame that has been verified.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Frame {
    /// The frame's type.
    pub tag: u8,
    /// Segments 0 to 2, which are a message's header, front and middle. A control frame has only the
    /// first.
    pub head: [Bytes; 3],
    /// Segment 3, which is a message's data.
    pub data: Payload,
}

/// The outcome of reading a frame's body.
#[derive(Debug, PartialEq, Eq)]
pub enum Body {
    /// The frame is complete, and has been verified.
    Complete(Frame),
    /// The sender aborted the frame, as Linux's client does when it revokes a message.
    Aborted,
}

/// A frame's first segment is normally decoded and dropped at once. This copies it out of its
/// chunk, once, when the rest of the frame has to be waited for.
pub(super) fn unshare_once(first: &mut Bytes, is_copied: &mut bool) {
    if !first.is_empty() && !std::mem::replace(is_copied, true) {
        *first = Bytes::copy_from_slice(first);
    }
}

pub(super) fn le32(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|n| bytes[at + n]))
}
