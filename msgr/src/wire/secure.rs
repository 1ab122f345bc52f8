//! The layout of a frame in secure mode: up to three blocks, each sealed with AES-128-GCM.
//!
//! ```text
//! [preamble | segment 0's first 48 bytes] [the rest of segment 0] [segments 1-3 | epilogue]
//! ```
//! Each segment is padded to 16 bytes, and a block with nothing in it is left out.

use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use bytes::{Bytes, BytesMut};

use super::Outgoing;
use super::frame::{Frame, PREAMBLE_LEN, Preamble, STATUS_ABORTED, STATUS_COMPLETE};
use super::input::Input;
use super::reader::Body;
use crate::perf::{self, Stat};
use crate::{Error, Payload};

const INLINE_LEN: usize = 48;
const TAG_LEN: usize = 16;
const PADDING: usize = 16;
const EPILOGUE_LEN: usize = 16;
const FIRST_BLOCK_LEN: usize = PREAMBLE_LEN + INLINE_LEN + TAG_LEN;

/// One direction of a link.
pub struct Cipher {
    key: LessSafeKey,
    /// Four fixed bytes, and a counter of the blocks so far.
    nonce: [u8; 12],
}

impl Cipher {
    /// The ciphers for the bytes to the dialer and for those from it.
    pub fn pair(secret: &[u8]) -> Result<[Self; 2], Error> {
        let cipher = |at: usize| {
            let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, secret.get(..16)?).ok()?);
            Some(Self { key, nonce: *secret.get(at..)?.first_chunk()? })
        };
        let pair = cipher(16)
            .zip(cipher(28))
            .ok_or_else(|| Error::protocol("secure mode's secret is too short"))?;
        Ok(pair.into())
    }

    fn next_nonce(&mut self) -> Nonce {
        let nonce = self.nonce;
        let count = u64::from_le_bytes(std::array::from_fn(|n| nonce[4 + n]));
        self.nonce[4..].copy_from_slice(&count.wrapping_add(1).to_le_bytes());
        Nonce::assume_unique_for_key(nonce)
    }

    fn seal(&mut self, mut block: Vec<u8>, out: &mut Outgoing) {
        let nonce = self.next_nonce();
        perf::add(Stat::SendEncryptedBytes, block.len());
        // It fails only for a block of 64 GiB. Sending nothing then is safe, and the peer notices.
        if self.key.seal_in_place_append_tag(nonce, Aad::empty(), &mut block).is_ok() {
            out.share(&block.into());
        }
    }

    fn open(&mut self, block: Bytes) -> Result<Bytes, Error> {
        let (mut block, nonce) = (BytesMut::from(block), self.next_nonce());
        let len = self
            .key
            .open_in_place(nonce, Aad::empty(), &mut block)
            .map_err(|_| Error::Tampered)?
            .len();
        block.truncate(len);
        perf::add(Stat::RecvEncryptedBytes, len);
        Ok(block.freeze())
    }

    pub(super) fn write(
        &mut self,
        preamble: &Preamble,
        first: &[u8],
        middle: [&Bytes; 2],
        data: &Payload,
        out: &mut Outgoing,
    ) {
        let (inline, rest) = first.split_at(first.len().min(INLINE_LEN));
        let mut block = Vec::with_capacity(FIRST_BLOCK_LEN);
        block.extend(preamble.to_bytes().iter().chain(inline));
        block.resize(PREAMBLE_LEN + INLINE_LEN, 0);
        self.seal(block, out);
        let pad = |block: &mut Vec<u8>| block.resize(block.len().next_multiple_of(PADDING), 0);
        if !rest.is_empty() {
            let mut block = rest.to_vec();
            pad(&mut block);
            self.seal(block, out);
        }
        if preamble.segment_count() > 1 {
            let mut block = Vec::with_capacity(last_block_len(preamble));
            for segment in middle {
                block.extend_from_slice(segment);
                pad(&mut block);
            }
            data.chunks().for_each(|chunk| block.extend_from_slice(chunk));
            pad(&mut block);
            block.push(STATUS_COMPLETE);
            pad(&mut block);
            self.seal(block, out);
        }
    }
}

fn padded(len: u32) -> usize {
    (len as usize).next_multiple_of(PADDING)
}

fn last_block_len(preamble: &Preamble) -> usize {
    preamble.lengths[1..].iter().copied().map(padded).sum::<usize>() + EPILOGUE_LEN + TAG_LEN
}

/// Reads sealed frames. Nothing of a block is looked at before its tag has been checked.
pub(super) struct SecureReader {
    cipher: Cipher,
    /// The current frame's preamble, and as much of its first segment as has been opened.
    current: Option<(Preamble, Bytes)>,
}

impl SecureReader {
    pub fn new(cipher: Cipher) -> Self {
        Self { cipher, current: None }
    }

    pub fn is_mid_frame(&self) -> bool {
        self.current.is_some()
    }

    pub fn preamble(&mut self, input: &mut Input) -> Result<Option<Preamble>, Error> {
        if self.current.is_none()
            && let Some(block) = input.take(FIRST_BLOCK_LEN)
        {
            let block = self.cipher.open(block)?;
            let preamble = Preamble::parse(&std::array::from_fn(|n| block[n]))?;
            self.current = Some((preamble, block.slice(PREAMBLE_LEN..)));
        }
        Ok(self.current.as_ref().map(|(preamble, _)| *preamble))
    }

    pub fn body(&mut self, input: &mut Input) -> Result<Option<Body>, Error> {
        let Some((preamble, first)) = &mut self.current else { return Ok(None) };
        let lengths = preamble.lengths;
        if first.len() < padded(lengths[0]) {
            let Some(block) = input.take(padded(lengths[0]) - INLINE_LEN + TAG_LEN) else {
                return Ok(None);
            };
            *first = [&first[..], &self.cipher.open(block)?].concat().into();
        }
        let mut segments =
            [first.slice(..lengths[0] as usize), Bytes::new(), Bytes::new(), Bytes::new()];
        let mut status = STATUS_COMPLETE;
        if preamble.segment_count() > 1 {
            let Some(block) = input.take(last_block_len(preamble)) else { return Ok(None) };
            let mut block = self.cipher.open(block)?;
            for (segment, len) in segments.iter_mut().zip(lengths).skip(1) {
                *segment = block.split_to(padded(len)).slice(..len as usize);
            }
            status = block[0] & 0x0f;
        }
        let ([first, front, middle, data], tag) = (segments, preamble.tag);
        self.current = None;
        match status {
            STATUS_COMPLETE => Ok(Some(Body::Complete(Frame {
                tag,
                head: [first, front, middle],
                data: data.into(),
            }))),
            STATUS_ABORTED => Ok(Some(Body::Aborted)),
            _ => Err(Error::protocol("a frame has an unknown status")),
        }
    }
}

/// Reads a frame with any preamble and any content, whose blocks are soundly sealed.
#[cfg(feature = "fuzzing")]
pub fn read_sealed(preamble: Preamble, mut content: &[u8]) -> Result<Option<Body>, Error> {
    let ([mut theirs, _], [ours, _]) = (Cipher::pair(&[0; 40])?, Cipher::pair(&[0; 40])?);
    let mut out = Outgoing::default();
    theirs.seal([&preamble.to_bytes()[..], &[0; INLINE_LEN]].concat(), &mut out);
    for len in [
        padded(preamble.lengths[0]).saturating_sub(INLINE_LEN),
        last_block_len(&preamble) - TAG_LEN,
    ] {
        let block = content.split_off(..len).filter(|block| !block.is_empty());
        block.into_iter().for_each(|block| theirs.seal(block.to_vec(), &mut out));
    }
    let mut reader = super::FrameReader::default();
    reader.secure(ours);
    reader.compression = Some((super::compression::Algorithm::Snappy, [1 << 20; 2]));
    reader.feed(out.slices().collect::<Vec<_>>().concat().into());
    reader.body()
}

/// A writer and a reader in secure mode, under a key that protects nothing.
#[cfg(feature = "fuzzing")]
pub fn sealed_ends() -> (super::FrameWriter, super::FrameReader) {
    let cipher =
        || Cipher::pair(&[0; 40]).map(|[first, _]| first).expect("a secret that is long enough");
    let mut reader = super::FrameReader::default();
    reader.secure(cipher());
    (super::FrameWriter { cipher: Some(Box::new(cipher())), ..Default::default() }, reader)
}
