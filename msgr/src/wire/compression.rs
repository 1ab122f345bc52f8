//! On-wire compression. Each segment of a frame is compressed on its own, with the header that
//! Ceph's compressor plugin for the algorithm writes.

use std::io::{Read, Write};

use bytes::Bytes;

use super::codec::{Decoder, Encoder};
use crate::Error;

/// No lz4 or snappy input expands by more than this, so a larger claim is false.
const MAX_RATIO: usize = 255;

/// A compression algorithm, with its number on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Algorithm {
    Snappy = 1,
    Zlib = 2,
    Zstd = 3,
    Lz4 = 4,
}

impl Algorithm {
    /// Every algorithm, with its name in Ceph's options.
    pub const ALL: [(Self, &str); 4] =
        [(Self::Snappy, "snappy"), (Self::Zlib, "zlib"), (Self::Zstd, "zstd"), (Self::Lz4, "lz4")];

    /// Returns the algorithm's name in Ceph's options.
    pub(crate) fn name(self) -> &'static str {
        Self::ALL[self as usize - 1].1
    }

    /// Compresses a segment. Returns `None` on failure, and the frame is then sent uncompressed.
    pub fn compress(self, plain: &[u8]) -> Option<Bytes> {
        let len = plain.len() as u32;
        Some(match self {
            _ if plain.is_empty() => Bytes::new(),
            Self::Snappy => snap::raw::Encoder::new().compress_vec(plain).ok()?.into(),
            Self::Zlib => {
                // Ceph's first byte says whether zlib or ISA-L made the stream.
                let mut deflate =
                    flate2::write::DeflateEncoder::new(vec![0], flate2::Compression::fast());
                deflate.write_all(plain).and_then(|()| deflate.finish()).ok()?.into()
            }
            Self::Zstd => {
                Encoder::default().put(len).raw(&zstd::bulk::compress(plain, 1).ok()?).finish()
            }
            Self::Lz4 => {
                let block = lz4_flex::block::compress(plain);
                Encoder::default().put(vec![(len, block.len() as u32)]).raw(&block).finish()
            }
        })
    }

    /// Decompresses a segment, and subtracts its length from `room`. It fails if the segment is
    /// invalid or would be longer than `room`.
    pub fn decompress(self, compressed: &Bytes, room: &mut u64) -> Result<Bytes, Error> {
        if compressed.is_empty() {
            return Ok(Bytes::new());
        }
        let (limit, mut plain) = (*room, Vec::new());
        let check = |len: usize| {
            Error::check_limit("an expanded size", len as u64, limit, "ms_max_message_size")
        };
        let bad = || Error::protocol(format!("a segment is not valid {self:?} data"));
        let check_claim = |len: usize| {
            check(len).and(if len <= compressed.len() * MAX_RATIO { Ok(()) } else { Err(bad()) })
        };
        let mut stream = |reader: &mut dyn Read| {
            reader.take(limit + 1).read_to_end(&mut plain).map_err(|_| bad())
        };
        match self {
            Self::Zlib => _ = stream(&mut flate2::bufread::DeflateDecoder::new(&compressed[1..]))?,
            Self::Zstd => {
                _ = stream(&mut zstd::Decoder::with_buffer(compressed.get(4..).ok_or_else(bad)?)?)?
            }
            Self::Snappy => {
                check_claim(snap::raw::decompress_len(compressed).map_err(|_| bad())?)?;
                plain = snap::raw::Decoder::new().decompress_vec(compressed).map_err(|_| bad())?;
            }
            Self::Lz4 => {
                let mut input = Decoder::new(compressed);
                // Each block may refer back into those before it.
                for (len, compressed_len) in input.get::<Vec<(u32, u32)>>()? {
                    let start = plain.len();
                    check_claim(start + len as usize)?;
                    plain.resize(start + len as usize, 0);
                    let (before, into) = plain.split_at_mut(start);
                    let made = lz4_flex::block::decompress_into_with_dict(
                        input.raw(compressed_len as usize)?,
                        into,
                        before,
                    );
                    made.ok().filter(|made| *made == len as usize).ok_or_else(bad)?;
                }
            }
        }
        check(plain.len())?;
        *room -= plain.len() as u64;
        Ok(plain.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_algorithm_gives_back_what_it_took_and_no_more_than_there_is_room_for() {
        let plain = b"the same words, over and over; ".repeat(4000);
        for (algorithm, _) in Algorithm::ALL {
            let (compressed, mut room) = (algorithm.compress(&plain).unwrap(), plain.len() as u64);
            assert!(compressed.len() < plain.len() / 10);
            assert!(matches!(
                algorithm.decompress(&compressed, &mut (room - 1)),
                Err(Error::OverLimit { .. })
            ));
            assert_eq!(
                (algorithm.decompress(&compressed, &mut room).unwrap(), room),
                (plain.clone().into(), 0)
            );
        }
    }
}
