//! Decrypts and verifies frames in secure mode.

use bytes::{Buf, Bytes, BytesMut};

use super::cipher::{Cipher, INLINE_LEN, last_block_len, padded};
use super::gcm::TAG_LEN;
use crate::Error;
use crate::perf::{self, Stat};
use crate::types::chunks::{self, ChunkPool, is_permanent};
use crate::types::{PLACED_FROM, Placement};
use crate::wire::frame::{
    Body, Frame, PREAMBLE_LEN, Preamble, STATUS_ABORTED, STATUS_COMPLETE, unshare_once,
};
use crate::wire::input::Input;
use crate::wire::long_data::LongData;

/// Reads encrypted frames. No byte of a block is parsed before its GCM tag has been verified.
pub(in crate::wire) struct SecureReader {
    cipher: Cipher,
    current: Option<PartialFrame>,
}

/// A frame whose first block has been read.
struct PartialFrame {
    preamble: Preamble,
    /// As much of the first segment as has been decrypted.
    first: Bytes,
    first_is_copied: bool,
    discards_data: bool,
    /// The padded front and middle, and the data, once the last block of a frame with long data has begun.
    long: Option<(Bytes, LongData)>,
}

impl SecureReader {
    pub(crate) fn new(cipher: Cipher) -> Self {
        Self { cipher, current: None }
    }

    pub(crate) fn is_mid_frame(&self) -> bool {
        self.current.is_some()
    }

    /// Returns about how many bytes the current frame still needs, with those that are unparsed.
    pub(crate) fn missing(&self) -> usize {
        self.current.as_ref().map_or(0, |it| match &it.long {
            Some((_, data)) => data.missing_memory() + TAG_LEN,
            None => {
                let discarded = if it.discards_data { it.preamble.lengths[3] as usize } else { 0 };
                it.preamble.total_len() as usize - discarded + TAG_LEN
            }
        })
    }

    /// Makes the current frame come without its data.
    pub(crate) fn discard_data(&mut self) {
        self.current.iter_mut().for_each(|frame| frame.discards_data = true);
    }

    pub(crate) fn footprint(&self) -> usize {
        self.current.as_ref().map_or(0, |PartialFrame { first, long, .. }| {
            first.len() + long.as_ref().map_or(0, |(head, data)| head.len() + data.footprint())
        })
    }

    pub(in crate::wire) fn long_data(&mut self) -> Option<&mut LongData> {
        self.current.as_mut()?.long.as_mut().map(|(_, data)| data)
    }

    pub(crate) fn preamble(&mut self, input: &mut Input) -> Result<Option<Preamble>, Error> {
        if self.current.is_none()
            && let Some(mut first) = read_block(&mut self.cipher, input, PREAMBLE_LEN + INLINE_LEN)?
        {
            let preamble = Preamble::parse(&std::array::from_fn(|n| first[n]))?;
            first.advance(PREAMBLE_LEN);
            let (first_is_copied, discards_data, long) = Default::default();
            self.current =
                Some(PartialFrame { preamble, first, first_is_copied, discards_data, long });
        }
        Ok(self.current.as_ref().map(|frame| frame.preamble))
    }

    pub(crate) fn body(
        &mut self,
        input: &mut Input,
        placement: &Placement,
    ) -> Result<Option<Body>, Error> {
        let Some(current) = &mut self.current else { return Ok(None) };
        let body = current.read(&mut self.cipher, input, placement)?;
        match body {
            Some(_) => self.current = None,
            None => unshare_once(&mut current.first, &mut current.first_is_copied),
        }
        Ok(body)
    }
}

impl PartialFrame {
    fn read(
        &mut self,
        cipher: &mut Cipher,
        input: &mut Input,
        placement: &Placement,
    ) -> Result<Option<Body>, Error> {
        let (preamble, lengths) = (self.preamble, self.preamble.lengths);
        if self.first.len() < padded(lengths[0]) {
            let rest = read_block(cipher, input, padded(lengths[0]) - INLINE_LEN)?;
            let Some(rest) = rest else { return Ok(None) };
            self.first = [&self.first[..], &rest].concat().into();
        }
        let (mut frame, mut status) =
            (Frame { tag: preamble.tag, ..Frame::default() }, STATUS_COMPLETE);
        if preamble.segment_count() > 1 {
            let last = if self.discards_data || lengths[3] as usize >= PLACED_FROM {
                self.read_long(cipher, input, placement, &mut frame)?
            } else {
                self.read_short(cipher, input, &mut frame)?
            };
            let Some(late_status) = last else { return Ok(None) };
            status = late_status & 0x0f;
        }
        frame.head[0] = std::mem::take(&mut self.first);
        frame.head[0].truncate(lengths[0] as usize);
        match status {
            STATUS_COMPLETE => Ok(Some(Body::Complete(frame))),
            STATUS_ABORTED => Ok(Some(Body::Aborted)),
            _ => Err(Error::protocol("a frame has an unknown status")),
        }
    }

    /// Decrypts the last block in one go, once all of it has arrived. Returns the frame's status.
    fn read_short(
        &self,
        cipher: &mut Cipher,
        input: &mut Input,
        frame: &mut Frame,
    ) -> Result<Option<u8>, Error> {
        let block = read_block(cipher, input, last_block_len(&self.preamble))?;
        let Some(block) = block else { return Ok(None) };
        let [_, front, middle, data] = self.preamble.lengths;
        let mut at = 0;
        let [front, middle, data] = [front, middle, data].map(|len| segment(&block, &mut at, len));
        (frame.head[1], frame.head[2], frame.data) = (front, middle, data.into());
        Ok(Some(block[at]))
    }

    /// Decrypts the last block as it arrives, while it is in the cache. Returns the frame's status at its end.
    fn read_long(
        &mut self,
        cipher: &mut Cipher,
        input: &mut Input,
        placement: &Placement,
        frame: &mut Frame,
    ) -> Result<Option<u8>, Error> {
        let [_, front, middle, data_len] = self.preamble.lengths;
        let head_len = padded(front) + padded(middle);
        if self.long.is_none() {
            let Some(ciphertext) = input.take(head_len) else { return Ok(None) };
            let mut head = BytesMut::new();
            cipher.begin();
            cipher.gcm.update(&ciphertext, &mut head);
            let placement = Some(placement).filter(|_| !self.discards_data);
            let head = head.freeze();
            let middle = head.slice(padded(front)..padded(front) + middle as usize);
            let data = LongData::new(&self.preamble, (&self.first, &middle), placement, false);
            self.long = Some((head, data));
        }
        let Some((_, data)) = &mut self.long else { return Ok(None) };
        data.decrypt(&input.take_up_to(data.missing()), |from, to| {
            cipher.gcm.update_into(from, to)
        });
        let tail_len = last_block_len(&self.preamble) - head_len - data_len as usize;
        let Some(tail) = (data.missing() == 0).then(|| input.take(tail_len + TAG_LEN)).flatten()
        else {
            return Ok(None);
        };
        let tail = finish_block(cipher, &tail)?;
        perf::add(Stat::RecvEncryptedBytes, head_len + data_len as usize);
        if let Some((head, data)) = self.long.take() {
            let mut at = 0;
            [frame.head[1], frame.head[2]] =
                [front, middle].map(|len| segment(&head, &mut at, len));
            frame.data = data.finish().0;
        }
        Ok(Some(tail[padded(data_len) - data_len as usize]))
    }
}

/// Returns the segment of `len` bytes at `at`, and moves that past its padding. A short one is copied if it would keep the
/// others alive.
fn segment(block: &Bytes, at: &mut usize, len: u32) -> Bytes {
    let bytes = block.slice(*at..*at + len as usize);
    *at += padded(len);
    let is_cheap = bytes.is_empty() || bytes.len() > chunks::CHUNK || is_permanent(&bytes);
    if is_cheap {
        return bytes;
    }
    perf::add_copy(bytes.len());
    Bytes::copy_from_slice(&bytes)
}

/// Returns the plaintext of a block of `len` bytes, once all of it has arrived and its tag has been verified.
fn read_block(cipher: &mut Cipher, input: &mut Input, len: usize) -> Result<Option<Bytes>, Error> {
    let Some(ciphertext) = input.take(len + TAG_LEN) else { return Ok(None) };
    cipher.begin();
    finish_block(cipher, &ciphertext).map(Some)
}

/// Decrypts the last bytes of a block, which end with its tag.
fn finish_block(cipher: &mut Cipher, ciphertext: &[u8]) -> Result<Bytes, Error> {
    let (ciphertext, tag) = ciphertext.split_last_chunk().ok_or(Error::Tampered)?;
    let decrypt = |plain: &mut BytesMut| cipher.gcm.update(ciphertext, plain);
    let plain = ChunkPool::Ciphers.make_unshared(ciphertext.len(), decrypt);
    perf::add(Stat::RecvEncryptedBytes, ciphertext.len());
    if cipher.gcm.verify(*tag) { Ok(plain) } else { Err(Error::Tampered) }
}
