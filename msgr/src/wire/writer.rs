//! Writes frames as bytes, and checksums them in crc mode.

use bytes::Bytes;

use super::OutBuffer;
use super::compression::Algorithm;
use super::control::ControlFrame;
use super::frame::{Preamble, Revision, STATUS_COMPLETE};
use super::msgr1::Msgr1Writer;
use super::secure::Cipher;
use crate::Payload;
use crate::types::crc::{SEED, crc32c};

/// Turns frames into bytes.
#[derive(Default)]
pub struct FrameWriter {
    /// The frame layout, which the banners negotiate.
    pub revision: Revision,
    /// The bytes that have been framed and not yet written.
    pub out: OutBuffer,
    /// In secure mode, this encrypts every frame.
    pub(crate) cipher: Option<Box<Cipher>>,
    /// On a link of msgr1, this writes in place of all the rest.
    pub(crate) msgr1: Option<Box<Msgr1Writer>>,
    /// The negotiated algorithm, and the length from which a frame is compressed.
    pub(crate) compression: Option<(Algorithm, u64)>,
}

impl FrameWriter {
    /// Creates a writer in crc mode, without compression.
    pub fn new(revision: Revision) -> Self {
        Self { revision, ..Self::default() }
    }

    /// Returns whether part of the latest frame is not in `out` yet. If so, call
    /// [`continue_frame`](Self::continue_frame) whenever `out` is empty.
    pub fn is_mid_frame(&self) -> bool {
        self.cipher.as_ref().is_some_and(|it| it.is_mid_frame())
    }

    /// Appends more of the latest frame, if there is any.
    pub fn continue_frame(&mut self) {
        if let Some(cipher) = self.cipher.as_mut().filter(|it| it.is_mid_frame()) {
            cipher.continue_frame(&mut self.out);
        }
    }

    /// Appends a control frame.
    pub fn control(&mut self, control: &ControlFrame) {
        if let Some(msgr1) = &self.msgr1 {
            return msgr1.control(control, &mut self.out);
        }
        let (tag, body) = control.encode();
        self.frame(tag, &body, [&Bytes::new(); 2], &Payload::new());
    }

    /// Appends a frame. Each segment must be under 4 GiB.
    pub fn frame(&mut self, tag: u8, first: &[u8], [front, middle]: [&Bytes; 2], data: &Payload) {
        let len = first.len() + front.len() + middle.len() + data.len();
        let compressed = self.compression.filter(|(_, min_len)| len as u64 >= *min_len).and_then(
            |(algorithm, _)| {
                let [first, front, middle, data] =
                    [first, front, middle, &data.clone().into_bytes()]
                        .map(|it| algorithm.compress(it));
                Some([first?, front?, middle?, data?])
                    .filter(|all| all.iter().map(Bytes::len).sum::<usize>() < len)
            },
        );
        match compressed {
            Some([first, front, middle, data]) => {
                self.write(tag, true, &first, [&front, &middle], &data.into())
            }
            None => self.write(tag, false, first, [front, middle], data),
        }
    }

    fn write(
        &mut self,
        tag: u8,
        compressed: bool,
        first: &[u8],
        [front, middle]: [&Bytes; 2],
        data: &Payload,
    ) {
        let lengths = [first.len(), front.len(), middle.len(), data.len()];
        let preamble = Preamble { tag, lengths: lengths.map(|len| len as u32), compressed };
        while self.is_mid_frame() {
            self.continue_frame();
        }
        if let Some(cipher) = &mut self.cipher {
            return cipher.write(&preamble, first, [front, middle], data, &mut self.out);
        }
        let count = preamble.segment_count();
        let mut crcs = [crc32c(SEED, first), crc32c(SEED, front), crc32c(SEED, middle), data.crc()];
        crcs[count..].fill(0);
        let crcs = crcs.map(u32::to_le_bytes);

        self.out.copy(&preamble.to_bytes());
        self.out.copy(first);
        if self.revision == Revision::V21 && !first.is_empty() {
            self.out.copy(&crcs[0]);
        }
        [front, middle].into_iter().chain(data.chunks()).for_each(|bytes| self.out.share(bytes));
        let (status, crcs) = match self.revision {
            Revision::V21 if count == 1 => return,
            Revision::V21 => (STATUS_COMPLETE, &crcs[1..]),
            Revision::V20 => (0, &crcs[..]),
        };
        self.out.copy(&[status]);
        self.out.copy(crcs.as_flattened());
    }
}
