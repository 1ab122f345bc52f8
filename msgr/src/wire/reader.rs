//! Parses a byte stream into frames, and verifies them in crc mode.

use bytes::Bytes;

use super::compression::Algorithm;
use super::crc::{SEGMENT_SEED, crc32c};
use super::frame::{
    Body, Frame, MESSAGE_TAG, PREAMBLE_LEN, Preamble, Revision, STATUS_ABORTED, STATUS_COMPLETE,
    le32, unshare_once,
};
use super::input::Input;
use super::msgr1::{self, Msgr1Reader};
use super::secure::{Cipher, SecureReader};
use crate::types::chunks::{CHUNK, SHARE_FROM};
use crate::{Error, Payload};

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
    input: Input,
    current: Option<PartialFrame>,
    secure: Option<Box<SecureReader>>,
    /// On a link of msgr1, this reads what comes before and after the segments.
    pub(crate) msgr1: Option<Box<Msgr1Reader>>,
    /// The negotiated algorithm, and the limits on a decompressed control frame and message.
    pub(crate) compression: Option<(Algorithm, [u64; 2])>,
}

/// A frame in crc mode whose preamble has been read.
struct PartialFrame {
    preamble: Preamble,
    step: Step,
    frame: Frame,
    /// How many bytes of the data have been dropped, if it is being discarded.
    discarded: Option<usize>,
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

    /// Returns how many bytes the data segment that is being read still needs. A transport may read
    /// that many before it feeds any.
    pub fn data_wanted(&self) -> usize {
        match &self.current {
            Some(current) if current.step == Step::Data => (current.preamble.lengths[3] as usize)
                .saturating_sub(current.data_read() + self.input.len()),
            _ => self.secure.as_ref().map_or(0, |it| it.missing().saturating_sub(self.input.len())),
        }
    }

    /// Returns the memory that is kept alive by bytes which are in no complete frame yet.
    pub(crate) fn footprint(&self) -> usize {
        let plain = self.current.as_ref().map_or(0, |PartialFrame { frame, .. }| {
            frame.head.iter().map(Bytes::len).sum::<usize>() + frame.data.footprint()
        });
        self.input.footprint() + plain + self.secure.as_ref().map_or(0, |it| it.footprint())
    }

    /// Returns about how much more memory the current frame needs. Data that is discarded passes
    /// through one chunk.
    pub(crate) fn missing(&self) -> usize {
        let (missing, to_discard) = match &self.current {
            Some(current @ PartialFrame { preamble, frame, discarded, .. }) => {
                let taken = frame.head.iter().map(Bytes::len).sum::<usize>() + current.data_read();
                let missing =
                    (preamble.total_len() as usize).saturating_sub(taken + self.input.len());
                (missing, discarded.map_or(0, |done| preamble.lengths[3] as usize - done))
            }
            None => (self.data_wanted(), self.secure.as_ref().map_or(0, |it| it.left_to_discard())),
        };
        missing.saturating_sub(to_discard) + to_discard.min(CHUNK)
    }

    /// Makes the current frame come without its data, which is still verified. Call this after
    /// [`preamble`](Self::preamble) has returned one, and before [`body`](Self::body).
    pub(crate) fn discard_data(&mut self) {
        if let Some(current) = &mut self.current {
            current.discarded.get_or_insert(0);
        } else if let Some(secure) = &mut self.secure {
            secure.discard_data();
        }
    }

    /// Copies the unfinished frame out of the chunks that it uses little of.
    pub(crate) fn unshare(&mut self) {
        self.input.unshare();
        let plain = self.current.as_mut().map(|it| &mut it.frame.data);
        let decrypted = self.secure.as_mut().and_then(|it| it.plaintext());
        plain.into_iter().chain(decrypted).for_each(Payload::copy_if_chunks_are_sparse);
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
            Some(secure) => secure.body(&mut self.input),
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
        Ok(frame)
    }

    fn plain_body(&mut self) -> Result<Option<Body>, Error> {
        let Some(current) = &mut self.current else { return Ok(None) };
        let (input, revision) = (&mut self.input, self.revision);
        let verdict = current.read_segments(input, revision).and_then(|()| match &self.msgr1 {
            None => current.finish(input, revision),
            Some(msgr1) if !msgr1.has_footer() => Some(Ok(true)),
            Some(msgr1) => Some(msgr1.verify(
                &input.take(msgr1::FOOTER_LEN)?,
                &current.frame,
                current.data_crc,
            )),
        });
        let Some(complete) = verdict.transpose()? else {
            unshare_once(&mut current.frame.head[0], &mut current.first_is_copied);
            return Ok(None);
        };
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
            discarded: None,
            data_crc: SEGMENT_SEED,
            first_crc: SEGMENT_SEED,
            first_is_copied: false,
        }
    }

    /// Begins an item of msgr1, whose first segment has been made from its fixed part.
    fn after_first((preamble, first): (Preamble, Bytes)) -> Self {
        let mut partial = Self { step: Step::Front, data_crc: msgr1::SEED, ..Self::new(preamble) };
        partial.frame.head[0] = first;
        partial
    }

    fn data_read(&self) -> usize {
        self.discarded.unwrap_or(self.frame.data.len())
    }

    /// Returns `None` until all segments have arrived.
    fn read_segments(&mut self, input: &mut Input, revision: Revision) -> Option<()> {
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
                Step::Data if (1..SHARE_FROM).contains(&lengths[3]) && self.discarded.is_none() => {
                    let data = input.take_unshared(lengths[3])?;
                    self.data_crc = crc32c(self.data_crc, &data);
                    self.frame.data.push(data);
                    Step::Epilogue
                }
                Step::Data if self.data_read() < lengths[3] => {
                    // The piece is checksummed now, while it is still in the cache.
                    let piece = input.take_piece(lengths[3] - self.data_read())?;
                    self.data_crc = crc32c(self.data_crc, &piece);
                    match &mut self.discarded {
                        Some(discarded) => *discarded += piece.len(),
                        None => self.frame.data.push_shared(piece),
                    }
                    Step::Data
                }
                Step::Data => Step::Epilogue,
                Step::Epilogue => return Some(()),
            };
        }
    }

    /// Reads the epilogue, and returns the outcome of [`verify`](Self::verify).
    fn finish(&self, input: &mut Input, revision: Revision) -> Option<Result<bool, Error>> {
        let epilogue = self.read_epilogue(input, revision)?;
        // The data keeps its checksum, in case it is sent on.
        if self.discarded.is_none() {
            self.frame.data.crc_or_init(|| self.data_crc);
        }
        Some(self.verify(&epilogue, revision))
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
    fn verify(&self, epilogue: &Epilogue, revision: Revision) -> Result<bool, Error> {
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
            let crc = self.frame.head.get(n).map_or(self.data_crc, |s| crc32c(SEGMENT_SEED, s));
            if crc != epilogue.crcs[n] {
                return Err(Error::Corrupt(name));
            }
        }
        Ok(complete)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::FrameWriter;

    fn random_frame(rng: &mut fastrand::Rng, longest: usize) -> Frame {
        let mut segment = || {
            let len = if rng.bool() { 0 } else { rng.usize(..longest) };
            (0..len).map(|_| rng.u8(..)).collect::<Bytes>()
        };
        Frame { tag: 17, head: [segment(), segment(), segment()], data: segment().into() }
    }

    fn encode(frames: &[Frame], revision: Revision) -> Vec<u8> {
        let mut writer = FrameWriter::new(revision);
        for Frame { tag, head: [first, front, middle], data } in frames {
            writer.frame(*tag, first, [front, middle], data);
        }
        writer.out.slices().flatten().copied().collect()
    }

    fn drain(reader: &mut FrameReader) -> Result<Vec<Body>, Error> {
        let mut bodies = Vec::new();
        while reader.preamble()?.is_some()
            && let Some(body) = reader.body()?
        {
            bodies.push(body);
        }
        Ok(bodies)
    }

    #[test]
    fn frames_survive_any_cutting_of_the_stream() {
        for seed in 0..60 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let revision = [Revision::V20, Revision::V21][seed as usize % 2];
            let frames: Vec<_> = (0..4).map(|_| random_frame(&mut rng, 90_000)).collect();
            let mut stream = Bytes::from(encode(&frames, revision));
            let mut reader = FrameReader { revision, ..FrameReader::default() };
            let mut read = Vec::new();
            while !stream.is_empty() {
                let longest = [3, 100, 5000, 50_000][rng.usize(..4)];
                reader.feed(stream.split_to(rng.usize(1..=longest).min(stream.len())));
                read.extend(drain(&mut reader).unwrap());
            }
            assert_eq!(
                read,
                frames.into_iter().map(Body::Complete).collect::<Vec<_>>(),
                "seed {seed}"
            );
            assert!(!reader.is_mid_frame());
        }
    }

    #[test]
    fn no_flipped_bit_changes_or_hides_a_frame() {
        for seed in 0..20 {
            let frame = || random_frame(&mut fastrand::Rng::with_seed(seed), 20);
            let revision = [Revision::V20, Revision::V21][seed as usize % 2];
            let stream = encode(&[frame()], revision);
            for bit in 0..stream.len() * 8 {
                let mut damaged = stream.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                let mut reader = FrameReader { revision, ..FrameReader::default() };
                reader.feed(damaged.into());
                if let Ok(read) = drain(&mut reader) {
                    assert_eq!(read, [Body::Complete(frame())], "seed {seed}, bit {bit}");
                }
            }
        }
    }

    #[test]
    fn discarded_data_is_verified_and_takes_no_memory() {
        const LEN: usize = 20 * CHUNK + 5;
        let head = ["header", "front", "middle"].map(Bytes::from);
        let frame = |len| Frame { tag: 17, head: head.clone(), data: vec![7; len].into() };
        for (is_secure, is_damaged) in [(false, false), (false, true), (true, false), (true, true)]
        {
            let (mut writer, mut reader) = (FrameWriter::default(), FrameReader::default());
            if is_secure {
                let ciphers = |is_connecting| Cipher::pair(&[1; 40], is_connecting).unwrap();
                let ([_, sending], [receiving, _]) = (ciphers(true), ciphers(false));
                writer.cipher = Some(Box::new(sending));
                reader.enter_secure_mode(receiving);
            }
            for len in [LEN, 9] {
                writer.frame(17, &head[0], [&head[1], &head[2]], &frame(len).data);
                while writer.is_mid_frame() {
                    writer.continue_frame();
                }
            }
            let mut stream: Vec<u8> = writer.out.slices().flatten().copied().collect();
            stream[LEN / 2] ^= u8::from(is_damaged);
            let (mut stream, mut rng) = (Bytes::from(stream), fastrand::Rng::with_seed(1));
            let mut read_all = || {
                let mut bodies = Vec::new();
                while !stream.is_empty() {
                    let longest = [3, 100, 5000, 100_000][rng.usize(..4)];
                    reader.feed(stream.split_to(rng.usize(1..=longest).min(stream.len())));
                    while reader.preamble()?.is_some() {
                        if bodies.is_empty() {
                            reader.discard_data();
                        }
                        let Some(body) = reader.body()? else { break };
                        bodies.push(body);
                    }
                    assert!(reader.footprint() + reader.missing() < 5 * CHUNK);
                }
                Ok::<_, Error>(bodies)
            };
            let expected = Vec::from([0, 9].map(|len| Body::Complete(frame(len))));
            assert_eq!(read_all().ok(), Some(expected).filter(|_| !is_damaged));
        }
    }

    #[test]
    fn received_data_is_sent_on_without_a_second_checksum() {
        let frame = Frame { tag: 17, data: vec![7; 100_000].into(), ..Frame::default() };
        let stream = encode(&[frame], Revision::V21);
        let mut reader = FrameReader::default();
        reader.feed(stream.clone().into());
        let Some(Body::Complete(frame)) = reader.body().unwrap() else { panic!("no frame") };
        frame.data.crc_or_init(|| panic!("the checksum was not kept"));
        assert_eq!(encode(&[frame], Revision::V21), stream);
    }

    #[test]
    fn short_data_that_spans_two_reads_needs_no_allocation_of_its_own() {
        let frame = Frame { tag: 17, data: vec![7; 4096].into(), ..Frame::default() };
        let mut reader = FrameReader::default();
        let bodies = encode(&[frame], Revision::V21)
            .chunks(3000)
            .flat_map(|read| {
                reader.feed(Bytes::copy_from_slice(read));
                drain(&mut reader).unwrap()
            })
            .collect::<Vec<_>>();
        let [Body::Complete(frame)] = &bodies[..] else { panic!("no frame") };
        assert_eq!(frame.data.to_vec(), [7; 4096]);
        assert!(frame.data.chunks().all(|chunk| crate::types::chunks::is_permanent(chunk)));
    }

    #[test]
    fn data_that_arrives_in_large_reads_is_not_copied() {
        let frame = Frame { tag: 17, data: vec![7; 100_000].into(), ..Frame::default() };
        let stream = Bytes::from(encode(&[frame], Revision::V21));
        let mut reader = FrameReader::default();
        reader.feed(stream.slice(..50_000));
        assert_eq!(drain(&mut reader).unwrap(), []);
        assert_eq!(reader.data_wanted(), 50_032);
        reader.feed(stream.slice(50_000..));
        let [Body::Complete(frame)] = &drain(&mut reader).unwrap()[..] else { panic!("no frame") };
        assert!(frame.data.chunks().all(|chunk| stream.as_ptr_range().contains(&chunk.as_ptr())));
    }
}
