//! Decrypts and verifies frames in secure mode.

use bytes::{Buf, Bytes};

use super::cipher::{Cipher, INLINE_LEN, last_block_len, padded};
use super::sink::Sink;
use crate::perf::{self, Stat};
use crate::types::chunks::{CHUNK, MIN_ROOM};
use crate::wire::frame::{
    Body, Frame, PREAMBLE_LEN, Preamble, STATUS_ABORTED, STATUS_COMPLETE, unshare_once,
};
use crate::wire::input::Input;
use crate::{Error, Payload};

/// Reads encrypted frames. No byte of a block is parsed before its GCM tag has been verified.
pub(in crate::wire) struct SecureReader {
    cipher: Cipher,
    /// The current frame's preamble, and as much of its first segment as has been decrypted.
    current: Option<(Preamble, Bytes)>,
    first_is_copied: bool,
    /// The length of the block that is being decrypted, and its plaintext so far.
    block: Option<(usize, Payload)>,
    /// The part of the current frame's last block that is dropped once it has been decrypted.
    gap: Option<Gap>,
}

/// The data segment of a frame, with its padding, while it is being discarded.
#[derive(Clone, Copy)]
struct Gap {
    /// The length of the plaintext before the gap.
    start: usize,
    len: usize,
    /// How many of its bytes have not been decrypted yet.
    left: usize,
}

impl SecureReader {
    pub(crate) fn new(cipher: Cipher) -> Self {
        Self { cipher, current: None, first_is_copied: false, block: None, gap: None }
    }

    pub(crate) fn is_mid_frame(&self) -> bool {
        self.current.is_some() || self.block.is_some()
    }

    /// Returns how many bytes the current block still needs.
    pub(crate) fn missing(&self) -> usize {
        self.block.as_ref().map_or(0, |(len, plain)| len - plain.len()) + self.left_to_discard()
    }

    pub(crate) fn left_to_discard(&self) -> usize {
        self.gap.map_or(0, |gap| gap.left)
    }

    /// Makes the current frame come without its data.
    pub(crate) fn discard_data(&mut self) {
        if let Some((Preamble { lengths, .. }, _)) = &self.current {
            let [_, front, middle, len] = lengths.map(padded);
            self.gap.get_or_insert(Gap { start: front + middle, len, left: len });
        }
    }

    pub(crate) fn footprint(&self) -> usize {
        let first = self.current.as_ref().map_or(0, |(_, first)| first.len());
        first + self.block.as_ref().map_or(0, |(_, plain)| plain.footprint())
    }

    /// Returns the current block's plaintext so far.
    pub(crate) fn plaintext(&mut self) -> Option<&mut Payload> {
        self.block.as_mut().map(|(_, plain)| plain)
    }

    /// Returns the plaintext of a block of `len` bytes, once its tag has been verified. Each piece
    /// is decrypted as it arrives, while it is in the cache. The gap of a frame's last block counts
    /// towards neither `len` nor the plaintext.
    fn decrypt_block(
        &mut self,
        input: &mut Input,
        len: usize,
        is_last: bool,
    ) -> Result<Option<Payload>, Error> {
        let (_, plain) = self.block.get_or_insert_with(|| {
            self.cipher.begin();
            (len, Payload::new())
        });
        while plain.len() < len {
            let gap = self.gap.as_mut().filter(|gap| is_last && gap.left > 0);
            let end = gap.as_ref().map_or(len, |gap| gap.start);
            if let Some(gap) = gap.filter(|_| plain.len() == end) {
                let Some(piece) = input.take_piece(gap.left) else { return Ok(None) };
                Sink::new(piece.len(), drop).pass(&mut self.cipher.gcm, &piece);
                gap.left -= piece.len();
                continue;
            }
            let (before, Some(piece)) = (plain.len(), input.take_piece(end - plain.len())) else {
                return Ok(None);
            };
            // A short piece in the middle is copied. It could keep a whole chunk alive, which
            // `Payload::footprint` allows for only at the ends.
            let keep = |decrypted: Bytes| {
                let is_at_an_end =
                    plain.is_empty() || plain.len() + decrypted.len() + MIN_ROOM > len;
                if is_at_an_end || decrypted.len() >= CHUNK - MIN_ROOM {
                    plain.push_shared(decrypted);
                } else {
                    plain.push(Bytes::copy_from_slice(&decrypted));
                }
            };
            Sink::new(piece.len(), keep).pass(&mut self.cipher.gcm, &piece);
            if plain.len() != before + piece.len() {
                return Err(Error::Tampered);
            }
        }
        let Some(tag) = input.take_array() else { return Ok(None) };
        perf::add(Stat::RecvEncryptedBytes, len);
        let plain = self.block.take().map(|(_, plain)| plain);
        if self.cipher.gcm.verify(tag) { Ok(plain) } else { Err(Error::Tampered) }
    }

    pub(crate) fn preamble(&mut self, input: &mut Input) -> Result<Option<Preamble>, Error> {
        if self.current.is_none()
            && (input.len() > 0 || self.block.is_some())
            && let Some(block) = self.decrypt_block(input, PREAMBLE_LEN + INLINE_LEN, false)?
        {
            let mut block = block.into_bytes();
            let preamble = Preamble::parse(&std::array::from_fn(|n| block[n]))?;
            block.advance(PREAMBLE_LEN);
            (self.current, self.first_is_copied) = (Some((preamble, block)), false);
        }
        Ok(self.current.as_ref().map(|(preamble, _)| *preamble))
    }

    pub(crate) fn body(&mut self, input: &mut Input) -> Result<Option<Body>, Error> {
        let body = self.decrypt_body(input);
        if let Some((_, first)) = &mut self.current {
            unshare_once(first, &mut self.first_is_copied);
        }
        body
    }

    fn decrypt_body(&mut self, input: &mut Input) -> Result<Option<Body>, Error> {
        let Some((preamble, first)) = &self.current else { return Ok(None) };
        let (preamble, lengths) = (*preamble, preamble.lengths);
        if first.len() < padded(lengths[0]) {
            let Some(rest) = self.decrypt_block(input, padded(lengths[0]) - INLINE_LEN, false)?
            else {
                return Ok(None);
            };
            self.current
                .iter_mut()
                .for_each(|(_, first)| *first = [&first[..], &rest.to_vec()].concat().into());
        }
        let (mut frame, mut status) =
            (Frame { tag: preamble.tag, ..Frame::default() }, STATUS_COMPLETE);
        if preamble.segment_count() > 1 {
            let kept_len = last_block_len(&preamble) - self.gap.map_or(0, |gap| gap.len);
            let Some(mut block) = self.decrypt_block(input, kept_len, true)? else {
                return Ok(None);
            };
            let mut segment = |len: u32| {
                let segment = block.split_front(len as usize);
                block.split_front(padded(len) - len as usize);
                segment
            };
            for n in [1, 2] {
                frame.head[n] = segment(lengths[n]).to_vec().into();
            }
            if self.gap.take().is_none() {
                frame.data = segment(lengths[3]);
            }
            status = block.chunks().next().map_or(0, |epilogue| epilogue[0] & 0x0f);
        }
        frame.head[0] = self.current.take().map(|(_, first)| first).unwrap_or_default();
        frame.head[0].truncate(lengths[0] as usize);
        match status {
            STATUS_COMPLETE => Ok(Some(Body::Complete(frame))),
            STATUS_ABORTED => Ok(Some(Body::Aborted)),
            _ => Err(Error::protocol("a frame has an unknown status")),
        }
    }
}
