//! The data segment of a frame, where it is long enough to be placed for the disk, or is being discarded.

use bytes::Bytes;

use super::frame::{MESSAGE_TAG, Preamble};
use super::message;
use crate::Payload;
use crate::types::chunks::CHUNK;
use crate::types::crc::Summer;
use crate::types::{DataSegment, Placement};

pub(super) enum LongData {
    Placed(Box<DataSegment>),
    /// The bytes are only verified.
    Discarded {
        missing: usize,
        summer: Option<Summer>,
    },
}

impl LongData {
    /// Begins the data of a frame that has these segments before it. Without a placement it is discarded. In crc mode it
    /// `is_summed`.
    pub(super) fn new(
        preamble: &Preamble,
        (header, middle): (&[u8], &Bytes),
        placement: Option<&Placement>,
        is_summed: bool,
    ) -> Self {
        let len = preamble.lengths[3] as usize;
        let Some(placement) = placement else {
            return Self::Discarded { missing: len, summer: is_summed.then(|| Summer::new(None)) };
        };
        // The embedder never sees the bytes of a compressed frame.
        let is_seen = preamble.tag == MESSAGE_TAG && !preamble.compressed;
        let offset = if is_seen { message::placed_for(header, middle, placement) } else { 0 };
        let blocks_at = Some(offset).filter(|_| is_seen && placement.block_checksums);
        let lender = placement.lender.clone().filter(|_| is_seen);
        let summer = (is_summed || blocks_at.is_some()).then(|| Summer::new(blocks_at));
        Self::Placed(Box::new(DataSegment::new((len, offset), lender, summer)))
    }

    pub(super) fn missing(&self) -> usize {
        match self {
            Self::Placed(data) => data.missing(),
            Self::Discarded { missing, .. } => *missing,
        }
    }

    /// Returns about how much more memory is needed. Data that is discarded passes through one chunk.
    pub(super) fn missing_memory(&self) -> usize {
        if let Self::Placed(data) = self { data.missing() } else { self.missing().min(CHUNK) }
    }

    pub(super) fn footprint(&self) -> usize {
        if let Self::Placed(data) = self { data.footprint() } else { 0 }
    }

    pub(super) fn placed(&mut self) -> Option<&mut DataSegment> {
        if let Self::Placed(data) = self { Some(data) } else { None }
    }

    /// Takes bytes that a transport has not placed by itself.
    pub(super) fn copy(&mut self, bytes: &[u8]) {
        match self {
            Self::Placed(data) => data.copy(bytes),
            Self::Discarded { missing, summer } => {
                summer.iter_mut().for_each(|summer| summer.update(bytes));
                *missing -= bytes.len();
            }
        }
    }

    /// Takes ciphertext. `decrypt` gets two slices of one length, and fills the second.
    pub(super) fn decrypt(&mut self, bytes: &[u8], mut decrypt: impl FnMut(&[u8], &mut [u8])) {
        match self {
            Self::Placed(data) => data.convert(bytes, decrypt),
            Self::Discarded { missing, .. } => {
                let mut nowhere = [0; 4096];
                bytes.chunks(nowhere.len()).for_each(|it| decrypt(it, &mut nowhere[..it.len()]));
                *missing -= bytes.len();
            }
        }
    }

    /// Returns the payload, and the checksum of what was discarded in its place.
    pub(super) fn finish(self) -> (Payload, Option<u32>) {
        match self {
            Self::Placed(data) => (data.finish(), None),
            Self::Discarded { summer, .. } => (Payload::new(), summer.map(|it| it.finish().0)),
        }
    }
}
