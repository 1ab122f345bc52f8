//! The layout of a frame in secure mode: up to three blocks, each sealed with AES-128-GCM.
//!
//! ```text
//! [preamble | segment 0's first 48 bytes] [the rest of segment 0] [segments 1-3 | epilogue]
//! ```
//! Each segment is padded to 16 bytes, and a block with nothing in it is left out.

use bytes::{Buf, Bytes, BytesMut};

use super::frame::{Frame, PREAMBLE_LEN, Preamble, STATUS_ABORTED, STATUS_COMPLETE};
use super::gcm::{Gcm, TAG_LEN};
use super::input::Input;
use super::reader::Body;
use super::{Outgoing, chunks};
use crate::perf::{self, Stat};
use crate::{Error, Payload};

const INLINE_LEN: usize = 48;
const PADDING: usize = 16;
const EPILOGUE_LEN: usize = 16;

/// Shorter parts are put together first, since each call of the cipher has a fixed cost.
const GATHER_BELOW: usize = 512;

/// One direction of a link.
pub struct Cipher {
    gcm: Gcm,
    /// Four fixed bytes, and a counter of the blocks so far.
    nonce: [u8; 12],
    gathered: Vec<u8>,
    /// The rest of a long frame's last block.
    unsealed: Payload,
}

impl Cipher {
    /// The ciphers for what one side reads and for what it writes.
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
        // If the cipher has failed, the peer finds no tag, and ends the link.
        sink.room(TAG_LEN).extend_from_slice(&self.gcm.tag().unwrap_or_default());
    }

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
        let sink = &mut Sink::new(|sealed| out.share(&sealed));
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

    /// Seals one more chunk of a long frame, which the transport then finds in the cache.
    pub(super) fn go_on(&mut self, out: &mut Outgoing) {
        let (part, sink) =
            (self.unsealed.take_front(chunks::CHUNK), &mut Sink::new(|it| out.share(&it)));
        self.feed(part.chunks().map(|it| &it[..]), sink);
        if self.unsealed.is_empty() {
            self.end(sink);
        }
    }
}

/// Collects a cipher's output in the thread's chunks, and gives each part to `take`.
struct Sink<F: FnMut(Bytes)> {
    chunk: BytesMut,
    take: F,
}

impl<F: FnMut(Bytes)> Sink<F> {
    fn new(take: F) -> Self {
        Self { chunk: chunks::take(), take }
    }

    fn flush(&mut self) {
        (self.take)(self.chunk.split().freeze());
        chunks::give_back(std::mem::take(&mut self.chunk));
    }

    fn room(&mut self, least: usize) -> &mut BytesMut {
        if self.chunk.capacity() - self.chunk.len() < least {
            self.flush();
            self.chunk = chunks::take();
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

/// Without its tag.
fn last_block_len(preamble: &Preamble) -> usize {
    preamble.lengths[1..].iter().copied().map(padded).sum::<usize>() + EPILOGUE_LEN
}

/// Reads sealed frames. Nothing of a block is looked at before its tag has been checked.
pub(super) struct SecureReader {
    cipher: Cipher,
    /// The current frame's preamble, and as much of its first segment as has been opened.
    current: Option<(Preamble, Bytes)>,
    /// The length of the block that is being opened, and its plain text so far.
    block: Option<(usize, Payload)>,
}

impl SecureReader {
    pub fn new(cipher: Cipher) -> Self {
        Self { cipher, current: None, block: None }
    }

    pub fn is_mid_frame(&self) -> bool {
        self.current.is_some() || self.block.is_some()
    }

    /// How many bytes the current block still needs.
    pub fn missing(&self) -> usize {
        self.block.as_ref().map_or(0, |(len, plain)| len - plain.len())
    }

    /// Decrypts each piece as it comes, while that is in the cache.
    fn open(&mut self, input: &mut Input, len: usize) -> Result<Option<Payload>, Error> {
        let (_, plain) = self.block.get_or_insert_with(|| {
            self.cipher.begin();
            (len, Payload::new())
        });
        while plain.len() < len {
            let (before, Some(piece)) = (plain.len(), input.take_piece(len - plain.len())) else {
                return Ok(None);
            };
            Sink::new(|opened| plain.push(opened)).pass(&mut self.cipher.gcm, &piece);
            if plain.len() != before + piece.len() {
                return Err(Error::Tampered);
            }
        }
        let Some(tag) = input.take_array() else { return Ok(None) };
        perf::add(Stat::RecvEncryptedBytes, len);
        let plain = self.block.take().map(|(_, plain)| plain);
        if self.cipher.gcm.verify(tag) { Ok(plain) } else { Err(Error::Tampered) }
    }

    pub fn preamble(&mut self, input: &mut Input) -> Result<Option<Preamble>, Error> {
        if self.current.is_none()
            && (input.len() > 0 || self.block.is_some())
            && let Some(block) = self.open(input, PREAMBLE_LEN + INLINE_LEN)?
        {
            let mut block = block.into_bytes();
            let preamble = Preamble::parse(&std::array::from_fn(|n| block[n]))?;
            block.advance(PREAMBLE_LEN);
            self.current = Some((preamble, block));
        }
        Ok(self.current.as_ref().map(|(preamble, _)| *preamble))
    }

    pub fn body(&mut self, input: &mut Input) -> Result<Option<Body>, Error> {
        let Some((preamble, first)) = &self.current else { return Ok(None) };
        let (preamble, lengths) = (*preamble, preamble.lengths);
        if first.len() < padded(lengths[0]) {
            let Some(rest) = self.open(input, padded(lengths[0]) - INLINE_LEN)? else {
                return Ok(None);
            };
            self.current
                .iter_mut()
                .for_each(|(_, first)| *first = [&first[..], &rest.to_vec()].concat().into());
        }
        let (mut frame, mut status) =
            (Frame { tag: preamble.tag, ..Frame::default() }, STATUS_COMPLETE);
        if preamble.segment_count() > 1 {
            let Some(mut block) = self.open(input, last_block_len(&preamble))? else {
                return Ok(None);
            };
            let mut segment = |len: u32| {
                let segment = block.take_front(len as usize);
                block.take_front(padded(len) - len as usize);
                segment
            };
            (frame.head[1], frame.head[2]) =
                (segment(lengths[1]).into_bytes(), segment(lengths[2]).into_bytes());
            frame.data = segment(lengths[3]);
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

/// Reads a frame with any preamble and any content, whose blocks are soundly sealed.
#[cfg(feature = "fuzzing")]
pub fn read_sealed(preamble: Preamble, mut content: &[u8]) -> Result<Option<Body>, Error> {
    let ((mut writer, mut reader), mut sealed) = (sealed_ends(), Payload::new());
    if let (Some(cipher), sink) = (&mut writer.cipher, &mut Sink::new(|bytes| sealed.push(bytes))) {
        cipher.seal([&preamble.to_bytes()[..], &[0; INLINE_LEN]], sink);
        for len in
            [padded(preamble.lengths[0]).saturating_sub(INLINE_LEN), last_block_len(&preamble)]
        {
            content
                .split_off(..len)
                .into_iter()
                .filter(|it| !it.is_empty())
                .for_each(|it| cipher.seal([it], sink));
        }
    }
    reader.compression = Some((super::compression::Algorithm::Snappy, [1 << 20; 2]));
    reader.feed(sealed.into_bytes());
    reader.body()
}

/// A writer and a reader in secure mode, under a key that protects nothing.
#[cfg(feature = "fuzzing")]
pub fn sealed_ends() -> (super::FrameWriter, super::FrameReader) {
    let [incoming, outgoing] = Cipher::pair(&[0; 40], true).expect("a secret that is long enough");
    let mut reader = super::FrameReader::default();
    reader.secure(incoming);
    (super::FrameWriter { cipher: Some(Box::new(outgoing)), ..Default::default() }, reader)
}
