//! Secure mode without a handshake, for the fuzz targets and the benchmarks.

use super::{Cipher, INLINE_LEN, Sink, last_block_len, padded};
use crate::wire::compression::Algorithm;
use crate::wire::frame::Preamble;
use crate::wire::{Body, FrameReader, FrameWriter};
use crate::{Error, Payload};

/// Encrypts a frame that has any preamble and any content, and then reads it.
pub fn read_sealed(preamble: Preamble, mut content: &[u8]) -> Result<Option<Body>, Error> {
    let ((mut writer, mut reader), mut sealed) = (sealed_ends(), Payload::new());
    if let (Some(cipher), sink) =
        (&mut writer.cipher, &mut Sink::new(0, |bytes| sealed.push(bytes)))
    {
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
    reader.compression = Some((Algorithm::Snappy, [1 << 20; 2]));
    reader.feed(sealed.into_bytes());
    reader.body()
}

/// Returns a writer and a reader in secure mode, with a key of zeros.
pub fn sealed_ends() -> (FrameWriter, FrameReader) {
    let [incoming, outgoing] = Cipher::pair(&[0; 40], true).expect("a secret that is long enough");
    let mut reader = FrameReader::default();
    reader.secure(incoming);
    (FrameWriter { cipher: Some(Box::new(outgoing)), ..Default::default() }, reader)
}
