//! Secure mode. A frame is up to three blocks, and each is encrypted with AES-128-GCM.
//!
//! ```text
//! [preamble | segment 0's first 48 bytes] [the rest of segment 0] [segments 1-3 | epilogue]
//! ```
//! Each segment is padded to 16 bytes, and a block with nothing in it is left out.

#[cfg(feature = "fuzzing")]
pub mod fuzzing;
#[allow(unsafe_code)]
mod gcm;
mod reader;

use bytes::{Bytes, BytesMut};

use self::gcm::{Gcm, TAG_LEN};
pub(super) use self::reader::SecureReader;
use super::Outgoing;
use super::chunks::{self, Pool};
use super::frame::{Preamble, STATUS_COMPLETE};
use crate::perf::{self, Stat};
use crate::{Error, Payload};

/// The first block holds this much of segment 0, after the preamble.
const INLINE_LEN: usize = 48;
const PADDING: usize = 16;
const EPILOGUE_LEN: usize = 16;

/// Parts that are shorter than this are copied together first, because each call of the cipher has
/// a fixed cost.
const GATHER_BELOW: usize = 512;

/// The key and nonce for one direction of a link.
pub struct Cipher {
    gcm: Gcm,
    /// The nonce is four fixed bytes, and then a counter that grows with each block.
    nonce: [u8; 12],
    gathered: Vec<u8>,
    /// The part of a long frame's last block that has not been encrypted yet.
    unsealed: Payload,
}

impl Cipher {
    /// Derives the ciphers for receiving and for sending from the connection secret. That holds the
    /// key, the accepting side's sending nonce, and then the connecting side's.
    pub fn pair(secret: &[u8], dialled: bool) -> Result<[Self; 2], Error> {
        let cipher = |encrypts: bool| {
            let nonce = *secret.get(if encrypts == dialled { 28 } else { 16 }..)?.first_chunk()?;
            Some(Self {
                gcm: Gcm::new(secret.first_chunk()?, encrypts)?,
                nonce,
                gathered: Vec::new(),
                unsealed: Payload::new(),
            })
        };
        let pair = cipher(false).zip(cipher(true));
        Ok(pair.ok_or_else(|| Error::protocol("secure mode's secret is too short"))?.into())
    }

    fn begin(&mut self) {
        self.gcm.begin(&self.nonce);
        let count = u64::from_le_bytes(std::array::from_fn(|n| self.nonce[4 + n]));
        self.nonce[4..].copy_from_slice(&count.wrapping_add(1).to_le_bytes());
    }

    fn seal<'a>(
        &mut self,
        parts: impl IntoIterator<Item = &'a [u8]>,
        sink: &mut Sink<impl FnMut(Bytes)>,
    ) {
        self.begin();
        self.feed(parts, sink);
        self.end(sink);
    }

    fn feed<'a>(
        &mut self,
        parts: impl IntoIterator<Item = &'a [u8]>,
        sink: &mut Sink<impl FnMut(Bytes)>,
    ) {
        for part in parts {
            perf::add(Stat::SendEncryptedBytes, part.len());
            if part.len() >= GATHER_BELOW || self.gathered.len() >= GATHER_BELOW {
                sink.pass(&mut self.gcm, &self.gathered);
                self.gathered.clear();
            }
            match part.len() {
                ..GATHER_BELOW => self.gathered.extend_from_slice(part),
                _ => sink.pass(&mut self.gcm, part),
            }
        }
        sink.pass(&mut self.gcm, &self.gathered);
        self.gathered.clear();
    }

    fn end(&mut self, sink: &mut Sink<impl FnMut(Bytes)>) {
        // If the cipher has failed, the tag is zeros. The peer then rejects it and ends the link.
        sink.room(TAG_LEN).extend_from_slice(&self.gcm.tag().unwrap_or_default());
    }

    /// Encrypts a frame into `out`. Data that is longer than a chunk is left for
    /// [`continue_frame`](Self::continue_frame).
    pub(super) fn write(
        &mut self,
        preamble: &Preamble,
        first: &[u8],
        middle: [&Bytes; 2],
        data: &Payload,
        out: &mut Outgoing,
    ) {
        static EPILOGUE: [u8; EPILOGUE_LEN] = (STATUS_COMPLETE as u128).to_le_bytes();
        let pad = |len: usize| &[0; PADDING][..len.next_multiple_of(PADDING) - len];
        let (inline, rest) = first.split_at(first.len().min(INLINE_LEN));
        let sink = &mut Sink::new(0, |sealed| out.share(&sealed));
        self.seal([&preamble.to_bytes(), inline, &[0; INLINE_LEN][inline.len()..]], sink);
        if !rest.is_empty() {
            self.seal([rest, pad(rest.len())], sink);
        }
        let middle = middle.into_iter().flat_map(|it| [&it[..], pad(it.len())]);
        let end = [pad(data.len()), &EPILOGUE];
        if data.len() > chunks::CHUNK {
            self.begin();
            self.feed(middle, sink);
            self.unsealed = data.chunks().cloned().chain(end.map(Bytes::from_static)).collect();
        } else if preamble.segment_count() > 1 {
            self.seal(middle.chain(data.chunks().map(|it| &it[..])).chain(end), sink);
        }
    }

    pub(super) fn is_mid_frame(&self) -> bool {
        !self.unsealed.is_empty()
    }

    /// Encrypts one more chunk of a long frame, which is then still in the cache when it is sent.
    pub(super) fn go_on(&mut self, out: &mut Outgoing) {
        let (part, sink) =
            (self.unsealed.take_front(chunks::CHUNK), &mut Sink::new(0, |it| out.share(&it)));
        self.feed(part.chunks().map(|it| &it[..]), sink);
        if self.unsealed.is_empty() {
            self.end(sink);
        }
    }
}

/// Collects a cipher's output in the thread's chunks, and passes each filled part to `take`.
struct Sink<F: FnMut(Bytes)> {
    chunk: BytesMut,
    take: F,
}

impl<F: FnMut(Bytes)> Sink<F> {
    fn new(wanted: usize, take: F) -> Self {
        Self { chunk: Pool::Ciphers.take(wanted), take }
    }

    fn flush(&mut self) {
        (self.take)(self.chunk.split().freeze());
        Pool::Ciphers.give_back(std::mem::take(&mut self.chunk));
    }

    fn room(&mut self, least: usize) -> &mut BytesMut {
        if self.chunk.capacity() - self.chunk.len() < least {
            self.flush();
            self.chunk = Pool::Ciphers.take(least);
        }
        &mut self.chunk
    }

    fn pass(&mut self, gcm: &mut Gcm, mut input: &[u8]) {
        while !input.is_empty() {
            let chunk = self.room(input.len().min(chunks::MIN_ROOM));
            let part;
            (part, input) = input.split_at(input.len().min(chunk.capacity() - chunk.len()));
            gcm.update(part, chunk);
        }
    }
}

impl<F: FnMut(Bytes)> Drop for Sink<F> {
    fn drop(&mut self) {
        self.flush();
    }
}

fn padded(len: u32) -> usize {
    (len as usize).next_multiple_of(PADDING)
}

/// Returns the length of a frame's third block, without its tag.
fn last_block_len(preamble: &Preamble) -> usize {
    preamble.lengths[1..].iter().copied().map(padded).sum::<usize>() + EPILOGUE_LEN
}
