//! Parses a byte stream into frames, and verifies them in crc mode.

use bytes::Bytes;

use super::compression::Algorithm;
use super::frame::{
    Body, Frame, MESSAGE_TAG, PREAMBLE_LEN, Preamble, Revision, STATUS_ABORTED, STATUS_COMPLETE,
    le32, unshare_once,
};
use super::input::Input;
use super::long_data::LongData;
use super::message;
use super::msgr1::{self, Msgr1Reader};
use super::secure::{Cipher, SecureReader};
use crate::types::crc::{self, SEED, Summer, crc32c};
use crate::types::{DataSegment, Lender, PLACED_FROM, Placement};
use crate::{Error, Payload};

/// Where long data may come next, a read goes only this far past what is known to come first. That covers the end
/// of one request and the start of the next, up to its data. Whatever it takes of that data must be copied.
pub(crate) const LOOKAHEAD: usize = 512;

/// Long data is expected until this many frames in a row have had none, which is more than a client's usual run of
/// reads. A frame with short data counts as several, since it needs a read of its own meanwhile.
const FRAMES_TO_FORGET: u8 = u8::MAX;
const SHORT_DATA_WEIGHT: u8 = 16;

/// Turns bytes into frames, wherever the reads cut them. It allocates only for bytes that have
/// arrived.
///
/// For each frame, call [`preamble`](Self::preamble) until it returns one, and check its lengths.
/// Then call [`body`](Self::body) until that returns the frame. `None` means that more bytes must
/// be [fed](Self::feed) first. After an error the stream cannot be read further.
#[derive(Default)]
pub struct FrameReader {
    /// The frame layout, which the banners negotiate.
    pub revision: Revision,
    /// Whether all of a frame's checksums may be 0, as they are from a Ceph daemon with `ms_crc_data = false`. Any
    /// other frame is still verified.
    pub(crate) accepts_blank_crcs: bool,
    input: Input,
    current: Option<PartialFrame>,
    secure: Option<Box<SecureReader>>,
    /// On a link of msgr1, this reads what comes before and after the segments.
    pub(crate) msgr1: Option<Box<Msgr1Reader>>,
    pub(crate) placement: Placement,
    /// How many frames have come since the latest with long data, or since the start.
    short_frames: u8,
    /// Until this is set, the peer has only claimed to have long data, and a few bytes of that keep no memory.
    has_had_long_data: bool,
    /// The negotiated algorithm, and the limits on a decompressed control frame and message.
    pub(crate) compression: Option<(Algorithm, [u64; 2])>,
}

/// A frame in crc mode whose preamble has been read.
struct PartialFrame {
    preamble: Preamble,
    step: Step,
    frame: Frame,
    discards_data: bool,
    /// This has the data until it is complete, unless that is short.
    long_data: Option<LongData>,
    data_crc: u32,
    first_crc: u32,
    first_is_copied: bool,
}

/// The part of the frame that is read next.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    /// Segment 0 is a message's header, or the whole of a control frame.
    First,
    FirstCrc,
    Front,
    Middle,
    Data,
    Epilogue,
}

impl FrameReader {
    /// Adds bytes from the transport.
    pub fn feed(&mut self, bytes: Bytes) {
        self.input.feed(bytes);
    }

    /// Decrypts every frame from here on.
    pub(crate) fn enter_secure_mode(&mut self, cipher: Cipher) {
        self.secure = Some(Box::new(SecureReader::new(cipher)));
    }

    /// Returns how many of the bytes that were fed have not been parsed.
    pub(crate) fn unread(&self) -> usize {
        self.input.len()
    }

    /// Takes `len` bytes that belong to no frame, such as the banner.
    pub(crate) fn unframed(&mut self, len: usize) -> Option<Bytes> {
        self.input.take(len)
    }

    /// Returns whether part of a frame has arrived.
    pub fn is_mid_frame(&self) -> bool {
        self.current.is_some()
            || self.input.len() > 0
            || self.secure.as_ref().is_some_and(|it| it.is_mid_frame())
            || self.msgr1.as_ref().is_some_and(|it| it.is_mid_item())
    }

    /// Returns the data segment, if the next bytes belong to it and a transport may place them there by itself. Also
    /// returns the lender, unless the bytes that arrive are ciphertext.
    #[inline]
    pub fn destination(&mut self) -> (Option<&mut DataSegment>, Option<&Lender>) {
        let data = self.current.as_mut().and_then(|it| it.long_data.as_mut()?.placed());
        let lender = self.placement.lender.as_ref().filter(|_| self.secure.is_none());
        (data.filter(|data| self.input.len() == 0 && data.missing() > 0), lender)
    }

    /// Returns how many bytes a read should take at most outside the [data segment](Self::destination), so that it
    /// leaves long data in the socket. Ciphertext cannot be placed, so secure mode has no such limit.
    #[inline]
    pub fn bytes_before_data(&self) -> usize {
        let (head, data) = match &self.current {
            Some(current) if current.discards_data => return usize::MAX,
            Some(current) => current.missing(),
            None => (0, 0),
        };
        if data >= PLACED_FROM {
            head.saturating_sub(self.input.len()).max(LOOKAHEAD)
        } else if self.short_frames < FRAMES_TO_FORGET && self.secure.is_none() {
            (head + data).saturating_sub(self.input.len()) + LOOKAHEAD
        } else {
            usize::MAX
        }
    }

    /// Returns the memory that is kept alive by bytes which are in no complete frame yet.
    pub(crate) fn footprint(&self) -> usize {
        let plain = self.current.as_ref().map_or(0, |PartialFrame { frame, long_data, .. }| {
            let data = long_data.as_ref().map_or(frame.data.footprint(), LongData::footprint);
            frame.head.iter().map(Bytes::len).sum::<usize>() + data
        });
        self.input.footprint() + plain + self.secure.as_ref().map_or(0, |it| it.footprint())
    }

    /// Returns about how much more memory the current frame needs.
    pub(crate) fn missing(&self) -> usize {
        let plain =
            self.current.as_ref().map(PartialFrame::missing).map(|(head, data)| head + data);
        let missing = plain.or_else(|| self.secure.as_ref().map(|it| it.missing()));
        missing.unwrap_or(0).saturating_sub(self.input.len())
    }

    /// Makes the current frame come without its data, which is still verified. Call this after
    /// [`preamble`](Self::preamble) has returned one, and before [`body`](Self::body).
    pub(crate) fn discard_data(&mut self) {
        if let Some(current) = &mut self.current {
            current.discards_data = true;
        } else if let Some(secure) = &mut self.secure {
            secure.discard_data();
        }
    }

    /// Copies the unfinished frame out of the buffers that it uses little of.
    pub(crate) fn unshare(&mut self) {
        self.input.unshare();
        let plain = self.current.as_mut().and_then(|it| it.long_data.as_mut());
        let data = plain.or_else(|| self.secure.as_mut()?.long_data());
        data.and_then(LongData::placed).into_iter().for_each(DataSegment::shrink);
    }

    /// Returns the preamble of the current frame, once that has arrived and been verified.
    pub fn preamble(&mut self) -> Result<Option<Preamble>, Error> {
        if let Some(secure) = &mut self.secure {
            return secure.preamble(&mut self.input);
        }
        if self.current.is_none() {
            if let Some(msgr1) = &mut self.msgr1 {
                self.current = msgr1.begin(&mut self.input)?.map(PartialFrame::after_first);
            } else if let Some(bytes) = self.input.take_array::<PREAMBLE_LEN>() {
                self.current = Some(PartialFrame::new(Preamble::parse(&bytes)?));
            }
        }
        Ok(self.current.as_ref().map(|current| current.preamble))
    }

    /// Returns the current frame, once all of it has arrived and been verified.
    pub fn body(&mut self) -> Result<Option<Body>, Error> {
        let Some(preamble) = self.preamble()? else { return Ok(None) };
        if !preamble.compressed {
            return self.raw_body();
        }
        Ok(match self.raw_body()? {
            Some(Body::Complete(frame)) => Some(Body::Complete(self.decompress(frame)?)),
            body => body,
        })
    }

    fn raw_body(&mut self) -> Result<Option<Body>, Error> {
        match &mut self.secure {
            Some(secure) => secure.body(&mut self.input, &self.placement),
            None => self.plain_body(),
        }
    }

    fn decompress(&self, mut frame: Frame) -> Result<Frame, Error> {
        let not_negotiated = || Error::protocol("a frame is compressed, which was not agreed");
        let (algorithm, limits) = self.compression.ok_or_else(not_negotiated)?;
        let mut room = limits[usize::from(frame.tag == MESSAGE_TAG)];
        for segment in &mut frame.head {
            *segment = algorithm.decompress(segment, &mut room)?;
        }
        frame.data = algorithm.decompress(&frame.data.into_bytes(), &mut room)?.into();
        if frame.data.len() >= PLACED_FROM {
            let extent = (
                frame.data.len(),
                message::placed_for(&frame.head[0], &frame.head[2], &self.placement),
            );
            let summer = self.placement.block_checksums.then(|| Summer::new(Some(extent.1)));
            let mut placed = DataSegment::new(extent, self.placement.lender.clone(), summer);
            frame.data.chunks().for_each(|chunk| placed.copy(chunk));
            frame.data = placed.finish();
        }
        Ok(frame)
    }

    fn plain_body(&mut self) -> Result<Option<Body>, Error> {
        let Some(current) = &mut self.current else { return Ok(None) };
        let (input, revision) = (&mut self.input, self.revision);
        let verdict = current.read_segments(input, revision, &self.placement).and_then(|()| {
            match &self.msgr1 {
                None => {
                    let epilogue = current.read_epilogue(input, revision)?;
                    Some(current.verify(&epilogue, revision, self.accepts_blank_crcs))
                }
                Some(msgr1) if !msgr1.has_footer() => Some(Ok(true)),
                Some(msgr1) => Some(msgr1.verify(
                    &input.take(msgr1::FOOTER_LEN)?,
                    &current.frame,
                    crc::combine(
                        msgr1::SEED,
                        current.data_crc,
                        current.preamble.lengths[3] as usize,
                    ),
                )),
            }
        });
        let Some(complete) = verdict.transpose()? else {
            unshare_once(&mut current.frame.head[0], &mut current.first_is_copied);
            let unproven = current.long_data.as_mut().filter(|_| !self.has_had_long_data);
            unproven.and_then(LongData::placed).into_iter().for_each(DataSegment::shrink);
            return Ok(None);
        };
        match current.preamble.lengths[3] as usize {
            0 => self.short_frames = self.short_frames.saturating_add(1),
            1..PLACED_FROM => {
                self.short_frames = self.short_frames.saturating_add(SHORT_DATA_WEIGHT)
            }
            _ => (self.short_frames, self.has_had_long_data) = (0, true),
        }
        Ok(self
            .current
            .take()
            .map(|it| if complete { Body::Complete(it.frame) } else { Body::Aborted }))
    }
}

/// The end of a frame, in the terms of either revision.
struct Epilogue {
    status: u8,
    crcs: [u32; 4],
}

impl PartialFrame {
    fn new(preamble: Preamble) -> Self {
        Self {
            preamble,
            step: Step::First,
            frame: Frame { tag: preamble.tag, ..Frame::default() },
            discards_data: false,
            long_data: None,
            data_crc: SEED,
            first_crc: SEED,
            first_is_copied: false,
        }
    }

    /// Begins an item of msgr1, whose first segment has been made from its fixed part.
    fn after_first((preamble, first): (Preamble, Bytes)) -> Self {
        let mut partial = Self { step: Step::Front, ..Self::new(preamble) };
        partial.frame.head[0] = first;
        partial
    }

    /// Returns how many bytes the segments before the data still need, and how much memory the data does.
    fn missing(&self) -> (usize, usize) {
        let (total, data) = (self.preamble.total_len() as usize, self.preamble.lengths[3] as usize);
        let head = total - data - self.frame.head.iter().map(Bytes::len).sum::<usize>();
        match &self.long_data {
            Some(long) => (head, long.missing_memory()),
            None if self.discards_data || self.step == Step::Epilogue => (head, 0),
            None => (head, data),
        }
    }

    /// Returns `None` until all segments have arrived.
    fn read_segments(
        &mut self,
        input: &mut Input,
        revision: Revision,
        placement: &Placement,
    ) -> Option<()> {
        let lengths = self.preamble.lengths.map(|len| len as usize);
        loop {
            self.step = match self.step {
                Step::First => {
                    self.frame.head[0] = input.take(lengths[0])?;
                    let has_crc = revision == Revision::V21 && lengths[0] > 0;
                    if has_crc { Step::FirstCrc } else { Step::Front }
                }
                Step::FirstCrc => {
                    self.first_crc = u32::from_le_bytes(input.take_array()?);
                    Step::Front
                }
                Step::Front => {
                    self.frame.head[1] = input.take_unshared(lengths[1])?;
                    Step::Middle
                }
                Step::Middle => {
                    self.frame.head[2] = input.take_unshared(lengths[2])?;
                    Step::Data
                }
                Step::Data if lengths[3] == 0 => Step::Epilogue,
                Step::Data if lengths[3] < PLACED_FROM && !self.discards_data => {
                    let data = input.take_unshared(lengths[3])?;
                    // The checksum of a payload in one block is that of the block.
                    let offset = message::data_offset(&self.frame.head[0]);
                    let has_blocks = placement.block_checksums
                        && offset as usize % Payload::BLOCK_LEN + data.len() > Payload::BLOCK_LEN;
                    let mut summer = Summer::new(has_blocks.then_some(offset));
                    summer.update(&data);
                    self.frame.data.push(data);
                    self.frame.data.keep_sums(summer);
                    self.data_crc = self.frame.data.crc();
                    Step::Epilogue
                }
                Step::Data => {
                    let placement = Some(placement).filter(|_| !self.discards_data);
                    let [header, _, middle] = &self.frame.head;
                    let begin = || LongData::new(&self.preamble, (header, middle), placement, true);
                    let data = self.long_data.get_or_insert_with(begin);
                    data.copy(&input.take_up_to(data.missing()));
                    let (data, crc) = self.long_data.take_if(|it| it.missing() == 0)?.finish();
                    self.data_crc = crc.unwrap_or_else(|| data.crc());
                    self.frame.data = data;
                    Step::Epilogue
                }
                Step::Epilogue => return Some(()),
            };
        }
    }

    fn read_epilogue(&self, input: &mut Input, revision: Revision) -> Option<Epilogue> {
        Some(match revision {
            Revision::V21 if self.preamble.segment_count() == 1 => {
                Epilogue { status: STATUS_COMPLETE, crcs: [self.first_crc, 0, 0, 0] }
            }
            Revision::V21 => {
                let bytes = input.take_array::<13>()?;
                let crcs = [self.first_crc, le32(&bytes, 1), le32(&bytes, 5), le32(&bytes, 9)];
                Epilogue { status: bytes[0], crcs }
            }
            Revision::V20 => {
                let bytes = input.take_array::<17>()?;
                Epilogue { status: bytes[0], crcs: [1, 5, 9, 13].map(|at| le32(&bytes, at)) }
            }
        })
    }

    /// Checks the checksums. Returns whether the frame is complete, as opposed to aborted.
    fn verify(
        &self,
        epilogue: &Epilogue,
        revision: Revision,
        accepts_blank: bool,
    ) -> Result<bool, Error> {
        let complete = match (revision, epilogue.status & 0x0f) {
            (Revision::V21, STATUS_COMPLETE) => true,
            (Revision::V21, STATUS_ABORTED) => false,
            (Revision::V21, _) => return Err(Error::Corrupt("epilogue")),
            // msgr2.0 marks an aborted frame with one bit that no checksum covers. No sender ever
            // set that bit, so it can only be corruption.
            (Revision::V20, 0) => true,
            (Revision::V20, _) => return Err(Error::Corrupt("epilogue")),
        };
        let checked = if complete { self.preamble.segment_count() } else { 0 };
        for (n, name) in ["header", "front", "middle", "data"].into_iter().enumerate().take(checked)
        {
            let crc = self.frame.head.get(n).map_or(self.data_crc, |s| crc32c(SEED, s));
            if crc != epilogue.crcs[n] {
                match epilogue.crcs == [0; 4] {
                    true if accepts_blank => break,
                    true => return Err(Error::NoChecksum),
                    false => return Err(Error::Corrupt(name)),
                }
            }
        }
        Ok(complete)
    }
}

#[cfg(test)]
mod tests;
