//! The bytes that wait to be written to a transport.

use std::collections::VecDeque;

use bytes::{Buf, Bytes, BytesMut};

use crate::perf;
use crate::types::chunks::CHUNK;

/// Below this length a copy is cheaper than a reference and its own `iovec`.
const COPY_BELOW: usize = 512;

/// A queue of bytes for a transport. Large buffers are held by reference, and the small pieces
/// between them are copied together.
#[derive(Debug, Default)]
pub struct OutBuffer {
    pieces: VecDeque<Piece>,
    gathered: BytesMut,
    len: usize,
}

#[derive(Debug)]
enum Piece {
    /// The piece is the next so many bytes of `gathered`.
    Gathered(usize),
    Shared(Bytes),
}

impl OutBuffer {
    /// Returns how many bytes wait.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether no bytes wait.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Appends a copy of `bytes`.
    #[inline]
    pub fn copy(&mut self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        self.gathered.extend_from_slice(bytes);
        self.len += bytes.len();
        match self.pieces.back_mut() {
            Some(Piece::Gathered(len)) => *len += bytes.len(),
            _ => self.pieces.push_back(Piece::Gathered(bytes.len())),
        }
    }

    /// Appends `bytes` by reference, or copies them if they are short.
    pub fn share(&mut self, bytes: &Bytes) {
        if bytes.len() < COPY_BELOW {
            return self.copy(bytes);
        }
        self.len += bytes.len();
        self.pieces.push_back(Piece::Shared(bytes.clone()));
    }

    /// Returns the waiting bytes in order.
    pub fn slices(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        let mut gathered = &self.gathered[..];
        self.pieces.iter().map(move |piece| match piece {
            Piece::Shared(bytes) => &bytes[..],
            Piece::Gathered(len) => {
                let slice;
                (slice, gathered) = gathered.split_at(*len);
                slice
            }
        })
    }

    /// Finds the first buffer that is held by reference and has at least `len` bytes. Returns its
    /// offset and the buffer. The search ends `horizon` bytes from the front.
    pub fn find_shared(&self, len: usize, horizon: usize) -> Option<(usize, &Bytes)> {
        let mut offset = 0;
        for piece in &self.pieces {
            offset += match piece {
                Piece::Shared(bytes) if bytes.len() >= len => return Some((offset, bytes)),
                Piece::Shared(bytes) => bytes.len(),
                Piece::Gathered(len) => *len,
            };
            if offset > horizon {
                break;
            }
        }
        None
    }

    /// Drops the first `count` bytes, which have been written.
    pub fn advance(&mut self, mut count: usize) {
        while count > 0
            && let Some(piece) = self.pieces.front_mut()
        {
            let (taken, left) = match piece {
                Piece::Shared(bytes) => {
                    let taken = count.min(bytes.len());
                    bytes.advance(taken);
                    (taken, bytes.len())
                }
                Piece::Gathered(len) => {
                    let taken = count.min(*len);
                    self.gathered.advance(taken);
                    *len -= taken;
                    (taken, *len)
                }
            };
            count -= taken;
            self.len -= taken;
            if left == 0 {
                self.pieces.pop_front();
            }
        }
    }

    /// Frees the spare capacity that a burst has left, beyond that for `kept` messages.
    pub(crate) fn shrink(&mut self, kept: usize) {
        self.pieces.shrink_to(2 * kept.max(self.pieces.len()));
        // `BytesMut` does not show the capacity before its start, but can be asked for it.
        if kept == 0 || self.gathered.try_reclaim(kept * COPY_BELOW) {
            self.gathered = BytesMut::from(&self.gathered[..]);
        }
    }

    /// Copies the short buffers, because each may keep a whole chunk of ciphertext alive.
    pub(crate) fn unshare(&mut self) {
        for piece in &mut self.pieces {
            if let Piece::Shared(bytes) = piece
                && bytes.len() < CHUNK / 2
            {
                perf::add_copy(bytes.len());
                *bytes = Bytes::copy_from_slice(bytes);
            }
        }
    }

    /// Moves as many bytes as fit into `target`, and returns their number.
    pub fn move_to(&mut self, target: &mut [u8]) -> usize {
        let mut filled = 0;
        for slice in self.slices() {
            let count = slice.len().min(target.len() - filled);
            target[filled..filled + count].copy_from_slice(&slice[..count]);
            filled += count;
            if filled == target.len() {
                break;
            }
        }
        perf::add_copy(filled);
        self.advance(filled);
        filled
    }
}
