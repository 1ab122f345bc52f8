//! The pieces that the peer has advertised, from their `RemoteBuf` until the session takes their bytes.
//!
//! With rails, READs finish out of order. The pieces are still reported and taken in order.

use std::collections::VecDeque;
use std::task::Waker;

use bytes::Bytes;
use osd_net_msgr::Payload;

use super::limits::{MAX_REMOTE_BUFS, RESERVED_FOR_CONTROL};
use super::rails::{Rails, ReadEvent};
use super::remote_buf::RailKeys;
use crate::device::{Device, Stat};
use crate::transport::qp_handle::QpHandle;
use crate::verbs::RemoteBuf;

/// How many pieces may be read ahead of the session on one QP. Rails need all that the peer can advertise.
const MAX_READ_AHEAD: usize = 4;

#[derive(Default)]
pub(super) struct Reads {
    pieces: VecDeque<Piece>,
    /// This many pieces at the front have had a READ.
    begun: usize,
    /// The total length of those.
    pub(super) begun_bytes: usize,
    /// This many pieces at the front have been read, and counted by [`take_newly_read`](Self::take_newly_read).
    counted: usize,
    /// How many READs have been pushed.
    serial: u64,
}

struct Piece {
    remote: RemoteBuf,
    keys: RailKeys,
    state: State,
}

enum State {
    Unread,
    /// A READ is on the QP with this number. A bounce buffer is freed as soon as it has been filled.
    Reading {
        qp: usize,
        serial: u64,
        is_bounced: bool,
    },
    InPool(Bytes),
    OnHeap(Bytes),
}

impl Reads {
    pub(super) fn add(&mut self, remote: RemoteBuf, keys: RailKeys) {
        self.pieces.push_back(Piece { remote, keys, state: State::Unread });
    }

    /// Returns how many pieces the peer must still keep readable.
    pub(super) fn unfinished(&self) -> usize {
        self.pieces.len() - self.counted
    }

    /// Pushes READs for the pieces that have lost theirs, and for further pieces until `limit` bytes are
    /// read ahead. If both pools are full, the bounce pool wakes `waker` when it has room.
    pub(super) fn push(
        &mut self,
        limit: usize,
        handle: &mut QpHandle,
        rails: &mut Rails,
        waker: &Waker,
    ) {
        let max_pieces = if rails.any_is_up() { MAX_REMOTE_BUFS } else { MAX_READ_AHEAD };
        for (index, piece) in self.pieces.iter_mut().enumerate() {
            let (len, is_new) = (piece.remote.length as usize, index >= self.begun);
            if is_new && (self.begun_bytes >= limit || self.begun >= max_pieces) {
                break;
            }
            if !matches!(piece.state, State::Unread) {
                continue;
            }
            let on_rail = rails.push_read(piece.remote, &piece.keys).map(|qp| (qp, false));
            let on_own =
                || push_on_own_qp(piece.remote, handle, waker).map(|is_bounced| (0, is_bounced));
            let Some((qp, is_bounced)) = on_rail.or_else(on_own) else { break };
            rails.on_read_pushed(qp, len);
            self.serial += 1;
            piece.state = State::Reading { qp, serial: self.serial, is_bounced };
            if is_new {
                (self.begun, self.begun_bytes) = (self.begun + 1, self.begun_bytes + len);
            }
        }
    }

    pub(super) fn on_event(&mut self, event: ReadEvent, device: &Device) {
        let (ReadEvent::Completed(number, _) | ReadEvent::Lost(number)) = event;
        let on_that_qp = self.pieces.iter_mut().filter_map(|piece| match piece.state {
            State::Reading { qp, serial, is_bounced } if qp == number => {
                Some((serial, is_bounced, piece))
            }
            _ => None,
        });
        let ReadEvent::Completed(_, buffer) = event else {
            let lost = on_that_qp.map(|(.., piece)| piece.state = State::Unread).count();
            return device.stats.add(Stat::ReadsRepeated, lost);
        };
        if let Some((_, is_bounced, piece)) = on_that_qp.min_by_key(|(serial, ..)| *serial) {
            piece.state = if is_bounced {
                to_heap(&buffer, device)
            } else {
                State::InPool(Bytes::from_owner(buffer))
            };
        }
    }

    /// Returns how many more pieces the peer can be told have been read.
    pub(super) fn take_newly_read(&mut self) -> usize {
        let is_read = |piece: &&Piece| matches!(piece.state, State::InPool(_) | State::OnHeap(_));
        let count = self.pieces.range(self.counted..).take_while(is_read).count();
        self.counted += count;
        count
    }

    /// Takes the bytes of the oldest piece, if it has been read and counted.
    pub(super) fn pop(&mut self) -> Option<Bytes> {
        self.counted = self.counted.checked_sub(1)?;
        let (State::InPool(bytes) | State::OnHeap(bytes)) = self.pieces.pop_front()?.state else {
            return None;
        };
        (self.begun, self.begun_bytes) = (self.begun - 1, self.begun_bytes - bytes.len());
        Some(bytes)
    }

    /// Copies the pieces that have been read out of the bulk pool.
    pub(super) fn release_buffers(&mut self, device: &Device) {
        for piece in &mut self.pieces {
            if let State::InPool(bytes) = &piece.state {
                piece.state = to_heap(bytes, device);
            }
        }
    }
}

fn to_heap(bytes: &[u8], device: &Device) -> State {
    device.stats.add(Stat::BulkBytesCopied, bytes.len());
    State::OnHeap(Payload::copy_to_pages(bytes))
}

/// Returns whether the READ's target is a bounce buffer, or `None` if it cannot be pushed now.
fn push_on_own_qp(remote: RemoteBuf, handle: &mut QpHandle, waker: &Waker) -> Option<bool> {
    if handle.qp.send_queue_space() <= RESERVED_FOR_CONTROL {
        return None;
    }
    let (pools, len) = (&handle.device.pools, remote.length as usize);
    let in_pool = pools.bulk.alloc(len, None);
    let is_bounced = in_pool.is_none();
    let target = in_pool.or_else(|| pools.bounce.alloc(len, Some(waker)))?;
    handle.push_rdma_read(target, remote);
    Some(is_bounced)
}
